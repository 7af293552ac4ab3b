function hotFunction(n) {
    let sum = 0;
    for (let i = 0; i < n; i++) sum = (sum * 31 + i) % 1000003;
    return sum;
}

let sum = 0;
for (const until = Date.now() + 1500; Date.now() < until; ) sum += hotFunction(100000);

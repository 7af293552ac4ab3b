@noinline hot_function(count) = foldl((sum, i) -> (sum * 31 + i) % 1000003, 1:count)

until = time() + 1.5
while time() < until
    global result = hot_function(1000000)
end

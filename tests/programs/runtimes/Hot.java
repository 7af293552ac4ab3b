public class Hot {
    static volatile long sum;

    static long hotFunction(int n) {
        long sum = 0;
        for (int i = 0; i < n; i++) sum = (sum * 31 + i) % 1000003;
        return sum;
    }

    public static void main(String[] none) {
        for (long until = System.currentTimeMillis() + 1500; System.currentTimeMillis() < until; )
            sum += hotFunction(100000);
    }

}

public class Nest {
    static long sum;

    static void inner() { for (int i = 0; i < 30; i++) sum = sum * 7 + i; }
    static void between() { inner(); sum++; }
    static void outer() { for (int i = 0; i < 1000; i++) between(); }

    public static void main(String[] unused) {
        for (long until = System.currentTimeMillis() + 1500; System.currentTimeMillis() < until; ) outer();
    }
}

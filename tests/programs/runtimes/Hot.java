public class Hot {
    static volatile long sum;

    static long hotFunction(int n) {
        long sum = 0;
        for (int i = 0; i < n; i++) sum = (sum * 31 + i) % 1000003;
        return sum;
    }

    static void work(long milliseconds) {
        for (long until = System.currentTimeMillis() + milliseconds; System.currentTimeMillis() < until; )
            sum += hotFunction(100000);
    }

    // Given a command, has that run on this process half way through.
    public static void main(String[] command) throws Exception {
        work(1000);
        if (command.length > 0) {
            String pid = Long.toString(ProcessHandle.current().pid());
            new ProcessBuilder(command[0], pid, command[1]).start().waitFor();
        }
        work(500);
    }
}

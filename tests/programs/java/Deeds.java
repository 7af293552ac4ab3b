import java.nio.ByteBuffer;
import java.util.concurrent.CountDownLatch;

/** Does the deed that each line of input names, under a deep stack, and answers with its pid. */
public class Deeds {
    static ByteBuffer kept;

    static void doze() throws Exception {
        Thread.sleep(400);
    }

    static void hoard() {
        kept = ByteBuffer.allocateDirect(96 << 20);
    }

    static void hang() throws Exception {
        var thread = new Thread(() -> descend(450, "await"), "hung");
        thread.setDaemon(true);
        thread.start();
    }

    static void await() throws Exception {
        new CountDownLatch(1).await();
    }

    static void wreck() throws Exception {
        var field = sun.misc.Unsafe.class.getDeclaredField("theUnsafe");
        field.setAccessible(true);
        ((sun.misc.Unsafe) field.get(null)).putAddress(8, 0);
    }

    static void descend(int left, String deed) {
        try {
            if (left > 0) descend(left - 1, deed);
            else if (deed.equals("doze")) doze();
            else if (deed.equals("hoard")) hoard();
            else if (deed.equals("hang")) hang();
            else if (deed.equals("await")) await();
            else if (deed.equals("wreck")) wreck();
        } catch (Exception error) {
            throw new AssertionError(error);
        }
    }

    public static void main(String[] none) {
        long pid = ProcessHandle.current().pid();
        for (var input = new java.util.Scanner(System.in); input.hasNext(); System.out.println(pid))
            descend(450, input.next());
    }
}

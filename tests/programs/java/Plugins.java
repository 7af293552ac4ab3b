import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.function.LongConsumer;

/**
 * Loads plug-ins and unloads them, so that each one's code takes the place of another's. For each
 * line of input, "NUMBER MILLISECONDS", the plug-in Gen00 with that number runs on a thread of its
 * own name. The one before it is unloaded first. Each answer is the pid.
 */
public class Plugins extends ClassLoader {
    LongConsumer make(String name) throws Exception {
        byte[] model = Plugins.class.getResourceAsStream("Gen00.class").readAllBytes();
        byte[] own = new String(model, StandardCharsets.ISO_8859_1)
                .replace("Gen00", name).getBytes(StandardCharsets.ISO_8859_1);
        var constructor = defineClass(name, own, 0, own.length).getDeclaredConstructor();
        constructor.setAccessible(true);
        return (LongConsumer) constructor.newInstance();
    }

    static void host(String name, long millis) throws Exception {
        var plugin = new Plugins().make(name);
        var thread = new Thread(() -> plugin.accept(millis), name);
        thread.start();
        thread.join();
    }

    public static void main(String[] none) throws Exception {
        long pid = ProcessHandle.current().pid();
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; System.out.println(pid)) {
            if (line.equals("pid")) continue;
            for (int i = 0; i < 3; i++) {
                System.gc();
                Thread.sleep(15);
            }
            String[] words = line.split(" ");
            host(String.format("Gen%02d", Integer.parseInt(words[0])), Long.parseLong(words[1]));
        }
    }
}

class Gen00 implements LongConsumer {
    static long sink;

    static void work() {
        for (int i = 0; i < 20000; i++) sink = sink * 31 + i;
    }

    public void accept(long millis) {
        for (long end = System.nanoTime() + millis * 1_000_000; System.nanoTime() < end; ) work();
    }
}

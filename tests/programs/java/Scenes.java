import java.io.FileInputStream;
import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import java.util.zip.Deflater;

/**
 * Runs scenes, each on a thread of its own, from cold until it has been compiled. Each prints the
 * stacks that it can have, as the JVM itself sees them, and when it ran. The heap is collected
 * meanwhile.
 *
 * <p>Usage: Scenes SECONDS SCENE...
 */
public class Scenes extends Thread {
    static volatile boolean isOver;
    static boolean isTelling;
    static final List<String> stacks = new ArrayList<>();
    static long sink;
    static Object kept;

    /** Notes its caller's stack. */
    static void tell() {
        var frames = new ArrayList<String>();
        var walker = StackWalker.getInstance(StackWalker.Option.SHOW_HIDDEN_FRAMES);
        walker.forEach(frame -> frames.add(String.format("[\"%s.%s\", %d]",
                frame.getClassName().replaceAll("/0x\\p{XDigit}+", ""), frame.getMethodName(),
                frame.getLineNumber())));
        stacks.add(frames.subList(1, frames.size()).toString());
    }

    static void count(int times) {
        if (isTelling) tell();
        for (int i = 0; i < times; i++) sink = sink * 31 + i;
    }

    static void inner() { count(2000); }
    static void middle() { inner(); }
    static void chain() { middle(); }

    interface Shape { void area(); }
    static class Square implements Shape { public void area() { count(3); } }
    static class Circle implements Shape { public void area() { count(4); } }
    static class Ring implements Shape { public void area() { count(5); } }
    static class Star implements Shape { public synchronized void area() { count(6); } }
    static final Shape[] shapes = {new Square(), new Circle(), new Ring(), new Star()};

    /** Makes short calls that cannot be inlined, so it is mostly in stubs, entries and exits. */
    static void virtual() {
        for (Shape shape : shapes) shape.area();
    }

    static void filter(int left) { proxy(left); }
    static void proxy(int left) { handler(left); }
    static void handler(int left) {
        if (left > 0) filter(left - 1);
        else count(50_000);
    }
    static void deep() { filter(130); }

    static final Runnable closure = () -> count(500);
    static MethodHandle handle;

    static void indirect() throws Throwable {
        closure.run();
        handle.invokeExact(500);
    }

    static final byte[] noise = new byte[1 << 16], room = new byte[1 << 17];
    static final Deflater deflater = new Deflater();
    static FileInputStream zeros;

    static void compress() {
        if (isTelling) tell();
        deflater.reset();
        deflater.setInput(noise, 0, 4096);
        deflater.finish();
        deflater.deflate(room);
    }

    static void read() throws Exception {
        if (isTelling) tell();
        for (int i = 0; i < 10; i++) zeros.read(room);
    }

    static void copy() {
        if (isTelling) tell();
        System.arraycopy(noise, 0, room, (int) (sink++ & 63), noise.length);
    }

    static void allocate() {
        if (isTelling) tell();
        kept = new Object[] {new long[40], new int[(int) (sink++ & 255)]};
    }

    static void fail() {
        count(3000);
        throw new IllegalStateException();
    }

    static void attempt() {
        try {
            fail();
        } catch (IllegalStateException expected) {
            sink++;
        }
    }

    final int scene;
    static final List<String> NAMES = List.of(
            "chain", "virtual", "deep", "indirect", "compress", "read", "copy", "allocate", "attempt");

    Scenes(String name) {
        super(name);
        scene = NAMES.indexOf(name);
    }

    void act() throws Throwable {
        switch (scene) {
            case 0 -> chain();
            case 1 -> virtual();
            case 2 -> deep();
            case 3 -> indirect();
            case 4 -> compress();
            case 5 -> read();
            case 6 -> copy();
            case 7 -> allocate();
            case 8 -> attempt();
        }
    }

    long sinceNs, untilNs;

    void play() throws Throwable {
        isTelling = true;
        do {
            act();
            if (isTelling) sinceNs = System.nanoTime();
            isTelling = false;
        } while (!isOver);
    }

    @Override
    public void run() {
        try {
            play();
            var tid = Files.readSymbolicLink(Path.of("/proc/thread-self")).getFileName();
            System.out.printf(
                    "{\"scene\": \"%s\", \"tid\": %s, \"since_ns\": %d, \"until_ns\": %d, \"stacks\": %s}%n",
                    getName(), tid, sinceNs, untilNs, stacks);
        } catch (Throwable error) {
            throw new AssertionError(error);
        }
    }

    public static void main(String[] words) throws Exception {
        long millis = (long) (1000 * Double.parseDouble(words[0]));
        new Random(1).nextBytes(noise);
        zeros = new FileInputStream("/dev/zero");
        var type = MethodType.methodType(void.class, int.class);
        handle = MethodHandles.lookup().findStatic(Scenes.class, "count", type);
        for (String name : List.of(words).subList(1, words.length)) {
            if (name.equals("wait")) {
                System.out.println("{}");
                System.in.read();
                continue;
            }
            var thread = new Scenes(name);
            stacks.clear();
            isOver = false;
            thread.start();
            Thread.sleep(millis / 2);
            System.gc();
            Thread.sleep(millis / 2);
            thread.untilNs = System.nanoTime();
            isOver = true;
            thread.join();
        }
    }
}

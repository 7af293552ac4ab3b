import javax.tools.ToolProvider;

/**
 * Runs javac once for each line of its input, in one JVM, and prints the seconds that each run took.
 *
 * <p>Usage: Compile ARGUMENT...
 */
public class Compile {
    public static void main(String[] words) throws Exception {
        System.out.println("{}");
        while (System.in.read() == '\n') {
            long since = System.nanoTime();
            if (ToolProvider.getSystemJavaCompiler().run(null, null, null, words) != 0)
                throw new AssertionError("it did not compile");
            System.out.println((System.nanoTime() - since) / 1e9);
        }
    }
}

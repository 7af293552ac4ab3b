import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.HashMap;

/** Works 200 frames deep. For each number of seconds that it reads, prints a step's microseconds. */
public class Deep {
    static final int DEPTH = 200, STEPS = 1000;
    static final HashMap<Integer, Integer> counts = new HashMap<>();

    static void round(int left) {
        if (left > 0) round(left - 1);
        else for (int i = 0; i < STEPS; i++) counts.merge(i, 1, Integer::sum);
    }

    public static void main(String[] none) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (String order; (order = input.readLine()) != null; ) {
            long began = System.nanoTime(), now, rounds = 0;
            long until = began + (long) (1e9 * Double.parseDouble(order));
            for (; (now = System.nanoTime()) < until; rounds++) round(DEPTH);
            System.out.println((now - began) / 1e3 / (rounds * STEPS));
        }
    }
}

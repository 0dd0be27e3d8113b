import java.io.*;
import java.util.*;
import java.util.concurrent.*;

/** Hands each word to a pool of threads, and collects garbage over a large heap. */
public class Words {
    public static void main(String[] arguments) throws Exception {
        var heap = new HashMap<Integer, String>();
        for (int i = 0; i < 500_000; i++) heap.put(i, "item " + i);
        var words = new ArrayList<String>();
        var pool = Executors.newScheduledThreadPool(2);
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            String word = '"' + line + '"';
            pool.schedule(() -> words.add(word), 5, TimeUnit.MILLISECONDS).get();
            System.gc();
            for (int i = 0; i < 500_000; i += 97)
                if (!heap.get(i).equals("item " + i)) throw new AssertionError(i);
            System.out.println(words);
        }
    }
}

using System.Runtime.CompilerServices;

for (var until = DateTime.UtcNow.AddSeconds(1.5); DateTime.UtcNow < until;)
    Hot.HotFunction(100000);

static class Hot {
    [MethodImpl(MethodImplOptions.NoInlining)]
    public static long HotFunction(int count) {
        long sum = 0;
        for (int i = 0; i < count; i++)
            sum = (sum * 31 + i) % 1000003;
        return sum;
    }
}

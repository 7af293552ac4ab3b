-module(hot).
-export([main/0]).

hot_function(0, Sum) -> Sum;
hot_function(Count, Sum) -> hot_function(Count - 1, (Sum * 31 + Count) rem 1000003).

main() ->
    hot_function(100000000, 0),
    halt().

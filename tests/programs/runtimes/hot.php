<?php
// Two workers in turn, as under php-fpm. The second runs what the first has compiled.
function hotFunction(int $count): int {
    for ($sum = 0, $i = 0; $i < $count; $i++)
        $sum = ($sum * 31 + $i) % 1000003;
    return $sum;
}

foreach ([0.2, 0.5] as $seconds) {
    if (!pcntl_fork()) {
        for ($until = microtime(true) + $seconds; microtime(true) < $until;)
            hotFunction(100000);
        exit;
    }
    pcntl_wait($status);
}

// Spends as many turns as it is told in functions that are all inlined into one.
use std::hint::black_box;

mod größe {
    #[inline(always)]
    pub fn 计算(count: u64) -> u64 {
        let (mut x, mut i) = (1u64, 0);
        while i < count {
            x = x.rotate_left(5) ^ (x >> 3) ^ i;
            i += 1;
        }
        x
    }

    pub struct Wert<T>(pub T);

    impl<T: Copy> Wert<T> {
        #[inline(never)]
        pub fn gib(&self) -> T {
            std::hint::black_box(self.0)
        }
    }
}

#[inline(always)]
fn middle(count: u64) -> u64 {
    größe::计算(count) + 1
}

#[inline(never)]
fn outer(count: u64) -> u64 {
    middle(count) * 3
}

fn main() {
    let count = std::env::args().nth(1).map_or(1, |word| word.parse().unwrap());
    black_box(größe::Wert(outer(count)).gib());
}

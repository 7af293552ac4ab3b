mod motor {
    pub struct Piston(pub u64);

    impl Piston {
        #[inline(never)]
        pub fn stroke(&mut self) {
            for turn in 0..100_000_000 {
                unsafe { std::ptr::write_volatile(&mut self.0, turn) };
            }
        }
    }
}

fn main() {
    let mut piston = motor::Piston(0);
    for _ in 0..5 {
        piston.stroke();
    }
}

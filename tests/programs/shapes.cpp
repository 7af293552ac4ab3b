#include <ctime>

namespace geometry {
template <typename T> struct Circle {
    __attribute__((noipa)) void spin(int turns) {
        for (volatile int i = 0; i < turns;) i = i + 1;
    }
};
}  // namespace geometry

int main() {
    while (std::clock() < CLOCKS_PER_SEC / 4) geometry::Circle<double>().spin(200000);
}

// Runs a script in a Python that it is linked with or, given LIBRARY, that it loads after many other
// mappings.
#include <Python.h>
#include <dlfcn.h>
#include <sys/mman.h>

__attribute__((noinline)) int host(int count, char **arguments) {
#ifdef LIBRARY
    for (int i = 0; i < 1500; i++)
        mmap(NULL, 1 << 16, i % 2 ? PROT_READ : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_GLOBAL);
    int (*run)(int, char **) = dlsym(library, "Py_BytesMain");
    return run(count, arguments) != 0;
#else
    // The linker moves this type into the program, and the library's own is never used.
    return Py_BytesMain(count, arguments) != 0 || PyCode_Type.tp_basicsize == 0;
#endif
}

int main(int count, char **arguments) {
    return host(count, arguments) * 2;
}

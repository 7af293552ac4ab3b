// A plug-in host that forgets a hook when it unloads its plug-in. Usage: host LIBRARY
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

static void *plugin;
static void (*volatile on_request)(long);

void load_plugin(const char *path) {
    plugin = dlopen(path, RTLD_NOW);
    on_request = dlsym(plugin, "greet");
}

void *reload_config(void *unused) {
    pthread_setname_np(pthread_self(), "reloader");
    usleep(70000);
    dlclose(plugin);
    return unused;
}

void serve_request(void) {
    on_request(100);
}

int main(int count, char **arguments) {
    load_plugin(arguments[1]);
    pthread_create(&(pthread_t){0}, NULL, reload_config, NULL);
    for (;; usleep(100000)) serve_request();
}

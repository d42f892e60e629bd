// Opens and closes the two libraries that it is given, each of which holds markstep, and ends while one is at work.

#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

extern char **environ;

static void *open_use_and_close(void *path) {
    void *library = dlopen(path, RTLD_NOW);
    assert(library);
    ((void (*)(size_t))dlsym(library, "use_both_versions"))(64);
    assert(dlclose(library) == 0);
    return NULL;
}

// On a thread that ends, since a live one that has used a library can keep it loaded.
static void use(char *path) {
    pthread_t thread;
    assert(pthread_create(&thread, NULL, open_use_and_close, path) == 0);
    assert(pthread_join(thread, NULL) == 0);
}

// The oldest handler runs last, so the busy thread goes on after whatever else `exit` does.
static void linger(void) {
    usleep(500000);
}

int main(int count, char **paths) {
    assert(count == 3 && atexit(linger) == 0);
    char **environment = environ;
    use(paths[1]);
    use(paths[2]);
    // A second `dlclose` can unload what the first had to keep.
    dlclose(dlopen(paths[1], RTLD_NOW));
    use(paths[1]);
    assert(environ == environment);

    void *library = dlopen(paths[2], RTLD_NOW);
    ((void (*)(void))dlsym(library, "keep_busy"))();
    dlclose(library);
    usleep(200000);
    return 0;
}

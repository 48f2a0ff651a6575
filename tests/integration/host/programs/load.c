/* Opens each library by name, as a CUDA runtime opens libcuda, and prints which copy it got. */
#include <dlfcn.h>
#include <stdio.h>

int main(int count, char **names) {
    for (int index = 1; index < count; index++) {
        void *library = dlopen(names[index], RTLD_NOW);
        const char *(*who)(void) = library ? (const char *(*)(void))dlsym(library, "who") : NULL;
        puts(who ? who() : library ? "loaded" : "missing");
    }
}

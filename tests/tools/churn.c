/* Usage: churn ROOT SEED STEPS [LETTERS]
 * Makes random changes under ROOT, prints the outcome of each, and then describes the tree. Two file systems that
 * behave alike give the same output. It is linked statically, so that it runs in any image. Letters leave things out:
 *   u  modes that keep the owner from reading, for a tree that is to be packed
 *   k  what the kernel's overlayfs cannot do: renaming directories, and hard links
 *   x  extended attributes */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define PICK(...) ((long[]){__VA_ARGS__})[below(sizeof((long[]){__VA_ARGS__}) / sizeof(long))]
enum { LONGEST = 4096, HANDLES = 4, MOST_FILES = 8192, OLD = 1500000000 };

static uint64_t state;
static const char *letters = "";
static char data[300000], long_name[256];
static int handles[HANDLES] = {-1, -1, -1, -1};

static unsigned below(unsigned bound) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % bound;
}

static int without(char letter) { return strchr(letters, letter) != NULL; }

static int is_directory(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

static int is_file(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0 && S_ISREG(status.st_mode);
}

/* It leads through directories that exist, so that most changes succeed. */
static void choose(char *path) {
    strcpy(path, ".");
    for (int depth = PICK(1, 2, 2, 3, 3, 4); depth > 0 && is_directory(path); depth--) {
        const char *names[] = {"a", "b", "c", "d", "e f", long_name};
        strcat(strcat(path, "/"), names[below(6)]);
    }
}

static const char *shown(const char *path) {
    static char buffers[4][LONGEST];
    static int next;
    char *out = buffers[next++ % 4], *end = out;
    for (; *path; path++)
        if (*path != 'L' || path[1] != 'L') *end++ = *path;
    *end = 0;
    return out;
}

static uint64_t digest(int file) {
    static unsigned char buffer[65536];
    uint64_t hash = 0;
    ssize_t length;
    for (off_t at = 0; (length = pread(file, buffer, sizeof buffer, at)) > 0; at += length)
        for (ssize_t index = 0; index < length; index++) hash = hash * 1099511628211u + buffer[index] + 1;
    return length < 0 ? (uint64_t)errno : hash;
}

static int is_entry(const struct dirent *entry) { return strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."); }

static int remove_tree(const char *path) {
    if (!is_directory(path)) return unlink(path);
    struct dirent **entries;
    int count = scandir(path, &entries, is_entry, alphasort);
    for (int index = 0; index < count; index++) {
        char child[LONGEST * 2];
        snprintf(child, sizeof child, "%s/%s", path, entries[index]->d_name);
        if (remove_tree(child) < 0) return -1;
    }
    return rmdir(path);
}

static int write_to(const char *path, int flags, off_t at, size_t length) {
    int file = open(path, O_WRONLY | flags, PICK(0644, 0644, 0666, 0444, 0755));
    if (file < 0) return -1;
    int outcome = pwrite(file, data, length, at) == (ssize_t)length ? 0 : -1;
    return close(file) < 0 ? -1 : outcome;
}

static int write_mapped(int file, off_t at, size_t length) {
    struct stat status;
    if (fstat(file, &status) < 0 || status.st_size == 0) return 0;
    char *map = mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (map == MAP_FAILED) return -1;
    at %= status.st_size;
    memcpy(map + at, data, (off_t)length < status.st_size - at ? (off_t)length : status.st_size - at);
    return munmap(map, status.st_size);
}

static mode_t choose_mode(int for_directory) {
    if (for_directory) return without('u') ? PICK(0755, 0755, 0555, 0700) : PICK(0755, 0755, 0775, 0700, 01777, 0555, 0311);
    return without('u') ? PICK(0644, 0444, 0755) : PICK(0644, 0644, 0666, 0444, 0755, 0200, 0);
}

static int change_path(const char **name, const char *path, const char *other, off_t at, size_t length) {
    int is_regular = is_file(path), is_plain = is_regular || is_directory(path);
    int may_write = is_regular || access(path, F_OK) < 0;
    const char *attribute = below(2) ? "user.one" : "user.two";
    struct timespec times[2] = {{0, UTIME_OMIT}, {OLD - below(1000), 0}};
    switch (below(24)) {
    case 0: case 1: case 2: case 3: *name = "mkdir"; return mkdir(path, PICK(0755, 0777, 0700));
    case 4: case 5: case 6: *name = "write"; return may_write ? write_to(path, O_CREAT | O_TRUNC | O_NOFOLLOW, 0, length) : 0;
    case 7: *name = "patch"; return is_regular ? write_to(path, 0, at, length) : 0;
    case 8: *name = "append"; return is_regular ? write_to(path, O_APPEND, 0, length) : 0;
    case 9: *name = "truncate"; return is_regular ? truncate(path, at + 1) : 0;
    case 10: case 11: *name = "unlink"; return unlink(path);
    case 12: *name = "rmdir"; return rmdir(path);
    case 13: *name = "rmtree"; return without('u') ? 0 : remove_tree(path);
    case 14: case 15: case 16: *name = "rename"; return without('k') && is_directory(path) ? 0 : rename(path, other);
    case 17: *name = "link"; return without('k') || !is_regular ? 0 : link(path, other);
    case 18: *name = "special";
        return below(2) ? symlink("nowhere/x", path) : mknod(path, (without('k') ? S_IFIFO : PICK(S_IFIFO, S_IFSOCK)) | 0644, 0);
    case 19: case 20: *name = "chmod"; return is_plain ? chmod(path, choose_mode(!is_regular)) : 0;
    case 21: *name = "utime"; return utimensat(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW);
    case 22: *name = "setxattr"; return without('x') || !is_plain ? 0 : setxattr(path, attribute, data, 9, PICK(0, 0, XATTR_CREATE));
    default: *name = "removexattr"; return without('x') || !is_plain ? 0 : removexattr(path, attribute);
    }
}

/* These files stay open while their names change. */
static int change_handle(const char **name, const char *path, off_t at, size_t length) {
    int *file = &handles[below(HANDLES)];
    struct stat status;
    if (*file < 0) {
        *name = "open";
        return is_file(path) && (*file = open(path, PICK(O_RDWR, O_RDWR, O_RDONLY))) < 0 ? -1 : 0;
    }
    switch (below(9)) {
    case 0: *name = "close"; close(*file); *file = -1; return 0;
    case 1: *name = "pwrite"; return pwrite(*file, data, length, at) == (ssize_t)length ? 0 : -1;
    case 2: *name = "ftruncate"; return ftruncate(*file, at + 1);
    case 3: *name = "mmap"; return write_mapped(*file, at, length) < 0 ? -1 : fsync(*file);
    case 4: *name = "allocate"; return (errno = posix_fallocate(*file, at, length)) ? -1 : 0;
    case 5: *name = "flock"; return flock(*file, PICK(LOCK_UN, (fcntl(*file, F_GETFL) & O_RDWR) ? LOCK_EX : LOCK_SH) | LOCK_NB);
    default:
        *name = "read";
        if (fstat(*file, &status) < 0) return -1;
        printf("%lld %llx ", (long long)status.st_size, (unsigned long long)digest(*file));
        return 0;
    }
}

static void describe(const char *path) {
    static struct { ino_t inode; char *path; } files[MOST_FILES];
    static int file_count;
    struct stat status;
    if (lstat(path, &status) < 0) return (void)printf("%s: %s\n", shown(path), strerror(errno));
    printf("%s %o", shown(path), status.st_mode);
    /* Exact only if it was set, or has not changed since the tree was packed. */
    if (strcmp(path, ".")) printf(" time %lld", status.st_mtime <= OLD ? (long long)status.st_mtime : -1);
    for (int index = 0; index < 2 && !without('x'); index++) {
        char value[16];
        ssize_t length = lgetxattr(path, index ? "user.one" : "user.two", value, sizeof value);
        if (length > 0) printf(" attribute%d %zd:%d", index, length, value[0]);
    }
    if (S_ISREG(status.st_mode)) {
        int file = open(path, O_RDONLY), first = 0;
        printf(" %lld %llx", (long long)status.st_size, file < 0 ? 0 : (unsigned long long)digest(file));
        if (file >= 0) close(file);
        while (first < file_count && files[first].inode != status.st_ino) first++;
        if (first < file_count) printf(" is %s", files[first].path);
        else if (file_count < MOST_FILES) files[file_count].inode = status.st_ino, files[file_count++].path = strdup(shown(path));
    }
    char target[64] = "";
    if (S_ISLNK(status.st_mode) && readlink(path, target, sizeof target - 1) > 0) printf(" -> %s", target);
    printf("\n");
    struct dirent **entries;
    int count = S_ISDIR(status.st_mode) ? scandir(path, &entries, is_entry, alphasort) : 0;
    for (int index = 0; index < count; index++) {
        char child[LONGEST * 2];
        snprintf(child, sizeof child, "%s/%s", path, entries[index]->d_name);
        if (strlen(child) < LONGEST) describe(child);
    }
}

int main(int count, char **words) {
    if (count < 4 || chdir(words[1]) < 0) return fprintf(stderr, "usage: churn ROOT SEED STEPS [LETTERS]\n"), 2;
    state = strtoull(words[2], NULL, 10);
    letters = count > 4 ? words[4] : "";
    memset(long_name, 'L', sizeof long_name - 1);
    umask(002);
    for (int step = 0; step < atoi(words[3]); step++) {
        char path[LONGEST], other[LONGEST];
        const char *name;
        choose(path), choose(other);
        off_t at = PICK(0, 10, 5000, 13000, 300000) + below(100);
        size_t length = PICK(1, 100, 100, 4096, 4096, 70000, 290000);
        unsigned first = below(256);
        for (size_t index = 0; index < length + 9; index++) data[index] = first + index * 7 + index / 251;
        int outcome = below(4) ? change_path(&name, path, other, at, length) : change_handle(&name, path, at, length);
        const char *result = outcome < 0 ? strerror(errno) : "ok";
        printf("%d %s %s, %s: %s\n", step, name, shown(path), shown(other), result);
    }
    for (int index = 0; index < HANDLES; index++)
        if (handles[index] >= 0 && close(handles[index]) < 0) printf("close: %s\n", strerror(errno));
    describe(".");
    return 0;
}

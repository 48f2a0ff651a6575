/* Usage: signal-probe PREFIX
 * Appends "ready" to the file PREFIX.<rank>, then the name of each signal that it gets. Before each line it reads a
 * file of the image that nothing has read yet, as a job that writes a checkpoint would; a failed read is logged too.
 * It ends when the file PREFIX.stop exists, or after SIGTERM, once no signal has come for a while. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);

    char path[4096], stop[4096], byte;
    const char *rank = getenv("SLURM_PROCID");
    snprintf(path, sizeof path, "%s.%s", argv[argc - 1], rank ? rank : "0");
    snprintf(stop, sizeof stop, "%s.stop", argv[argc - 1]);
    int log = open(path, O_WRONLY | O_CREAT | O_APPEND, 0644);
    dprintf(log, "ready\n");

    for (int count = 0, terminated = 0;;) {
        int signal = sigtimedwait(&all, NULL, &(struct timespec){.tv_nsec = 200000000});
        if (signal < 0) {
            if (errno == EAGAIN && (terminated || access(stop, F_OK) == 0)) return 0;
            continue;
        }
        terminated |= signal == SIGTERM;
        snprintf(path, sizeof path, "/unread/%d", count++);
        int readable = read(open(path, O_RDONLY), &byte, 1) == 1;
        dprintf(log, "%s%s\n", sigabbrev_np(signal), readable ? "" : " (the image is gone)");
    }
}

/* Usage: mpi-exchange BYTES
 * Passes a message of that size round a ring of all ranks, and checks every byte. Rank 0 prints each rank's host. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { NAME_SIZE = 64 };

static unsigned char pattern(int rank, int index) { return (unsigned char)(rank * 31 + index % 251); }

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    int bytes = atoi(argv[1]), next = (rank + 1) % size, previous = (rank + size - 1) % size;
    unsigned char *sent = malloc(bytes), *received = calloc(bytes, 1);
    for (int i = 0; i < bytes; i++) sent[i] = pattern(rank, i);
    MPI_Sendrecv(sent, bytes, MPI_BYTE, next, 0, received, bytes, MPI_BYTE, previous, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (int i = 0; i < bytes; i++)
        if (received[i] != pattern(previous, i)) MPI_Abort(MPI_COMM_WORLD, 1);

    char host[NAME_SIZE] = "", *hosts = calloc(size, NAME_SIZE);
    gethostname(host, NAME_SIZE - 1);
    MPI_Gather(host, NAME_SIZE, MPI_CHAR, hosts, NAME_SIZE, MPI_CHAR, 0, MPI_COMM_WORLD);
    for (int i = 0; rank == 0 && i < size; i++) printf("%s%c", hosts + i * NAME_SIZE, i + 1 < size ? ' ' : '\n');
    MPI_Finalize();
    return 0;
}

// Runs the kernels' AArch64 code under qemu-user: for each byte that it reads, the job at the start of a shared file.
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char **arguments) {
    int file = open(arguments[1], O_RDWR);
    int64_t *job = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    char byte;
    while (write(1, &job, sizeof job) && read(0, &byte, 1))
        for (int64_t part = 0; part < job[1]; part++) ((void (*)(int64_t *, int64_t))job[0])(job, part);
}

// The pool's threads are not started here.
int PyThread_acquire_lock(void *lock, int wait) { __builtin_trap(); }
void PyThread_release_lock(void *lock) { __builtin_trap(); }

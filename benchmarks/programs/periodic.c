/* periodic PERIOD_US SECONDS: every period, four bursts of different work, each at its own fixed phase. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static long long now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static void burst(int kind, int pipe_ends[2])
{
	char byte = 0, *pages;
	struct stat about;

	for (int i = 0; i < 12; i++) {
		if (kind == 0) {
			pages = mmap(0, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
			memset(pages, 1, 8192);
			mprotect(pages, 4096, PROT_READ);
			munmap(pages, 8192);
		} else if (kind == 1) {
			int fd = open("/dev/null", O_RDONLY);

			fstat(fd, &about);
			lseek(fd, 0, SEEK_SET);
			close(dup(fd));
			close(fd);
		} else if (kind == 2) {
			if (write(pipe_ends[1], &byte, 1) + read(pipe_ends[0], &byte, 1) != 2)
				exit(1);
		} else {
			getppid();
			getuid();
			getgid();
			umask(022);
		}
	}
}

int main(int argc, char **argv)
{
	long long quarter = atoll(argv[1]) * 250, due = now(), end = due + atof(argv[2]) * 1e9;
	int pipe_ends[2];

	if (argc != 3 || pipe(pipe_ends))
		return 2;
	for (int kind = 0; due < end; kind = (kind + 1) % 4, due += quarter) {
		while (now() < due)
			;
		burst(kind, pipe_ends);
	}
	return 0;
}

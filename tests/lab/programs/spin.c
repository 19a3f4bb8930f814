/* spin MILLISECONDS [THREADS]: each thread uses that much CPU time. Prints the process's CPU time in ns. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MAX_THREADS 64

static long long budget_ns;

static long long read_clock(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void *spin(void *unused)
{
	while (read_clock(CLOCK_THREAD_CPUTIME_ID) < budget_ns)
		for (int i = 0; i < 100; i++)
			/* QEMU runs one CPU at a time. Without the yield, it starves the others. */
			__asm__ volatile(".rept 400\n nop\n .endr\n yield");
	return unused;
}

int main(int argc, char **argv)
{
	pthread_t others[MAX_THREADS];
	int threads = argc > 2 ? atoi(argv[2]) : 1;

	if (argc < 2 || threads < 1 || threads > MAX_THREADS)
		return 2;
	budget_ns = atoll(argv[1]) * 1000000;
	for (int i = 1; i < threads; i++)
		pthread_create(&others[i], NULL, spin, NULL);
	spin(NULL);
	for (int i = 1; i < threads; i++)
		pthread_join(others[i], NULL);
	printf("%lld\n", read_clock(CLOCK_PROCESS_CPUTIME_ID));
	return 0;
}

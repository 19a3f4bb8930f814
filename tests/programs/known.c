/* Work whose event counts are known.
 *
 *   known calls N THREADS CHILDREN   N getppid calls in the main thread, in each thread and in each child
 *   known gated N THREADS CHILDREN   the same, but the threads exist first, and all wait for a byte on stdin
 *   known paced N SECONDS            N getppid calls, spread evenly over that time, sleeping in between
 *   known writes ROUNDS              in each round, writes variable i of `watched` 1 + i % 4 times
 *   known tight ROUNDS VARIABLES     in each round, writes each of these variables once, and does nothing else
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

volatile long watched[24];
static long calls;
static pthread_barrier_t gate;

static void call(long count)
{
	while (count--)
		getppid();
}

static void *thread_main(void *unused)
{
	pthread_barrier_wait(&gate);
	call(calls);
	return unused;
}

static void spread_calls(int threads, int children, int gated)
{
	pthread_t ids[threads + 1];
	pthread_attr_t small;
	char byte;

	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, 1 << 17);
	pthread_barrier_init(&gate, 0, threads + 1);
	for (int i = 0; i < threads; i++)
		pthread_create(&ids[i], &small, thread_main, 0);
	if (gated && (write(1, "ready\n", 6) < 0 || read(0, &byte, 1) < 0))
		exit(1);
	thread_main(0);
	for (int i = 0; i < children; i++) {
		if (!fork()) {
			call(calls);
			_exit(0);
		}
		wait(0);
	}
	for (int i = 0; i < threads; i++)
		pthread_join(ids[i], 0);
}

int main(int argc, char **argv)
{
	calls = atol(argv[2]);
	if (!strcmp(argv[1], "paced")) {
		for (int step = 0; step < 100; step++) {
			call(calls / 100);
			usleep(atof(argv[3]) * 1e4);
		}
	} else if (!strcmp(argv[1], "tight")) {
		for (long round = 0, variables = atol(argv[3]); round < calls; round++)
			for (int i = 0; i < variables; i++)
				watched[i] = round;
	} else if (!strcmp(argv[1], "writes")) {
		for (long round = 0; round < calls; round++)
			for (int i = 0; i < 24; i++) {
				for (int n = 0; n <= i % 4; n++)
					watched[i] = round;
				for (volatile int idle = 0; idle < 50000; idle++)
					;
			}
	} else if (argc == 5) {
		spread_calls(atoi(argv[3]), atoi(argv[4]), !strcmp(argv[1], "gated"));
	}
	return 0;
}

/* spin BUSY_THREADS IDLE_THREADS SECONDS: prints how many rounds of arithmetic the busy threads got through. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static volatile int stop;
static long rounds;

static void *busy(void *unused)
{
	unsigned long state = 1, own = 0;

	for (; !stop; own++)
		for (int i = 0; i < 1000; i++) {
			state = state * 6364136223846793005UL + 1;
			__asm__ volatile("" : "+r"(state));
		}
	__atomic_add_fetch(&rounds, own, __ATOMIC_RELAXED);
	return unused;
}

static void *idle(void *unused)
{
	pause();
	return unused;
}

int main(int argc, char **argv)
{
	int count = argc == 4 ? atoi(argv[1]) : 0;
	pthread_t threads[count + 1];
	pthread_attr_t small;

	if (!count)
		return 2;
	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, 1 << 17);
	for (int i = atoi(argv[2]); i > 0; i--)
		pthread_create(&threads[count], &small, idle, 0);
	for (int i = 0; i < count; i++)
		pthread_create(&threads[i], &small, busy, 0);
	usleep(atof(argv[3]) * 1e6);
	stop = 1;
	for (int i = 0; i < count; i++)
		pthread_join(threads[i], 0);
	printf("%ld\n", rounds);
	return 0;
}

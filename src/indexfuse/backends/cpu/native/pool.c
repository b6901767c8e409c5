/* The thread pool. The caller claims tasks along with the workers, and waits only for tasks that one has begun,
 * so a worker that is asleep or has lost its core delays nothing. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "runtime.h"

static const double TASK_WORK = 128e3;   /* the least that is worth a task */
static const double LONG_WORK = 512e3;   /* the least for which the host is told to let others run */
static const int64_t SPIN_NANOSECONDS = 100000;
enum { TASKS_PER_THREAD = 8, VECTOR_MULTIPLE = 64 };

typedef struct {
    Kernel kernel;
    const int64_t *frame, *extents;
    int64_t rank;
    /* A task has one point of each loop before `cut`, `length` points of that one, and all of those after. */
    int64_t cut, length, pieces, tasks;
    Failure failure;
} Job;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static Job job; /* valid for whoever has claimed a task of it */
static atomic_flag busy = ATOMIC_FLAG_INIT;
static _Alignas(64) _Atomic int64_t unclaimed;
static _Alignas(64) _Atomic int64_t unfinished, first_failed;
static atomic_int threads = 1, sleepers, stopped;
static pthread_t workers[MAX_THREADS];
static int worker_count, avoided_core = -1;

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int run_task(const Job *of, int64_t task, Failure *failure) {
    int64_t box[2 * MAX_LOOPS];
    for (int64_t k = of->rank - 1; k >= 0; k--) {
        int64_t count = k > of->cut ? 1 : k == of->cut ? of->pieces : of->extents[k];
        int64_t length = k > of->cut ? of->extents[k] : k == of->cut ? of->length : 1;
        box[2 * k] = task % count * length;
        box[2 * k + 1] = box[2 * k] + length < of->extents[k] ? box[2 * k] + length : of->extents[k];
        task /= count;
    }
    return of->kernel(of->frame, box, failure);
}

static void work_while_there_are_tasks(void *unused) {
    (void)unused;
    for (int64_t left = unclaimed; left > 0; left = unclaimed) {
        if (!atomic_compare_exchange_weak(&unclaimed, &left, left - 1)) continue;
        int64_t task = job.tasks - left;
        Failure failure;
        /* The lowest task's failure is reported, so the error does not depend on timing. */
        if (task < first_failed && run_task(&job, task, &failure)) {
            pthread_mutex_lock(&lock);
            if (task < first_failed) job.failure = failure, first_failed = task;
            pthread_mutex_unlock(&lock);
        }
        unfinished--;
    }
}

static void *worker(void *argument) {
    int number = (int)(intptr_t)argument;
    while (!stopped) {
        for (int64_t idle_since = now(); number < threads && now() - idle_since < SPIN_NANOSECONDS; relax()) {
            if (unclaimed > 0) work_while_there_are_tasks(NULL), idle_since = now();
        }
        pthread_mutex_lock(&lock);
        sleepers++;
        while (!stopped && (unclaimed == 0 || number >= threads)) pthread_cond_wait(&wake, &lock);
        sleepers--;
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

/* If a thread cannot be made, the others do its share. Signals stay with the host's own threads. */
static void hire_workers(void) {
    if (worker_count + 1 >= threads) return;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; worker_count + 1 < threads; worker_count++) {
        if (pthread_create(&workers[worker_count], NULL, worker, (void *)(intptr_t)(worker_count + 1))) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    avoided_core = -1;
}

/* Linux often wakes a thread on the core of the one that woke it, where the two would only take turns. */
static void keep_workers_off_this_core(void) {
#ifdef __linux__
    int core = sched_getcpu();
    cpu_set_t allowed;
    if (core == avoided_core || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    if (CPU_COUNT(&allowed) > 1) CPU_CLR(core, &allowed);
    for (int k = 0; k < worker_count; k++) pthread_setaffinity_np(workers[k], sizeof allowed, &allowed);
    avoided_core = core;
#endif
}

static void divide(Job *into, int64_t wanted) {
    int64_t outer = 1;
    for (into->cut = 0; into->cut < into->rank - 1 && into->extents[into->cut] < (wanted + outer - 1) / outer;) {
        outer *= into->extents[into->cut++];
    }
    int64_t extent = into->extents[into->cut], pieces = (wanted + outer - 1) / outer;
    into->length = (extent + pieces - 1) / pieces;
    if (into->length > 4 * VECTOR_MULTIPLE || (into->cut == into->rank - 1 && into->cut > 0)) {
        into->length = (into->length + VECTOR_MULTIPLE - 1) / VECTOR_MULTIPLE * VECTOR_MULTIPLE;
    }
    into->pieces = (extent + into->length - 1) / into->length;
    into->tasks = outer * into->pieces;
}

int runtime_launch(Runtime *runtime, Kernel kernel, const int64_t *frame, const int64_t *extents, int64_t rank,
                   double work, int64_t one_each) {
    if (work >= LONG_WORK) runtime->before_long_work(runtime);
    int64_t count = threads, most = one_each ? count : count * TASKS_PER_THREAD;
    int64_t wanted = work / TASK_WORK < (double)most ? (int64_t)(work / TASK_WORK) : most;
    /* The pool serves one caller at a time. Any other has a core of its own already. */
    if (rank == 0 || count == 1 || wanted < 2 || atomic_flag_test_and_set(&busy)) {
        int64_t box[2 * MAX_LOOPS];
        for (int64_t k = 0; k < rank; k++) box[2 * k] = 0, box[2 * k + 1] = extents[k];
        return kernel(frame, box, &runtime->failure);
    }
    if (!runtime->on_hosts_threads) hire_workers(), keep_workers_off_this_core();
    job = (Job){.kernel = kernel, .frame = frame, .extents = extents, .rank = rank};
    divide(&job, wanted);
    first_failed = unfinished = job.tasks;
    unclaimed = job.tasks;
    if (runtime->on_hosts_threads) {
        runtime->on_hosts_threads(work_while_there_are_tasks, (int)count);
    } else if (sleepers) {
        pthread_mutex_lock(&lock);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&lock);
    }
    work_while_there_are_tasks(NULL);
    for (int spins = 0; unfinished; spins++) spins < 2000 ? relax() : (void)sched_yield();
    int status = first_failed < job.tasks ? STATUS_CHECK_FAILED : STATUS_OK;
    runtime->failure = job.failure;
    atomic_flag_clear(&busy);
    return status;
}

/* A forked child has none of the workers, and must not find their job or their lock. */
static void forget_workers(void) {
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&wake, NULL);
    worker_count = sleepers = 0;
    unclaimed = 0;
    atomic_flag_clear(&busy);
}

void pool_hire(void) {
    while (atomic_flag_test_and_set(&busy)) sched_yield();
    hire_workers();
    atomic_flag_clear(&busy);
}

void pool_stop(void) {
    threads = 1;
    pthread_mutex_lock(&lock);
    stopped = 1;
    pthread_cond_broadcast(&wake);
    pthread_mutex_unlock(&lock);
    for (int k = 0; k < worker_count; k++) pthread_join(workers[k], NULL);
}

void pool_start(void) { pthread_atfork(NULL, NULL, forget_workers); }
void pool_set_threads(int count) { threads = count; }
int pool_threads(void) { return threads; }

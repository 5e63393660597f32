/* Streams and events, and the few kernels that the stand-in CuPy queues. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "device.h"

struct launch {
    void (*kernel)(void *);
    void *argument;
    struct launch *next;
};

struct stream {
    struct launch *first, *last;
    long queued, completed;
    struct stream *next;
};

struct event {
    struct stream *stream;
    long place;
};

static struct stream default_stream, *streams = &default_stream;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

void *stream_create(void) {
    struct stream *stream = calloc(1, sizeof *stream);
    pthread_mutex_lock(&lock);
    stream->next = streams, streams = stream;
    pthread_mutex_unlock(&lock);
    return stream;
}

static struct stream *resolve(void *handle) {
    static __thread struct stream *own;
    if (handle == PER_THREAD_STREAM) return own = own ?: stream_create();
    return handle ?: &default_stream;
}

static void *run_kernels(void *argument) {
    struct stream *stream = argument;
    pthread_mutex_lock(&lock);
    for (struct launch *launch; (launch = stream->first); free(launch)) {
        pthread_mutex_unlock(&lock);
        launch->kernel(launch->argument);
        pthread_mutex_lock(&lock);
        stream->first = launch->next, stream->completed++;
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

void stream_enqueue(void *handle, void (*kernel)(void *), void *argument) {
    struct stream *stream = resolve(handle);
    struct launch *launch = malloc(sizeof *launch);
    *launch = (struct launch){kernel, argument, NULL};
    pthread_mutex_lock(&lock);
    if (stream->first) {
        stream->last->next = launch;
    } else {
        pthread_t thread;
        stream->first = launch;
        pthread_create(&thread, NULL, run_kernels, stream);
        pthread_detach(thread);
    }
    stream->last = launch, stream->queued++;
    pthread_mutex_unlock(&lock);
}

struct event *event_create(void) { return calloc(1, sizeof(struct event)); }

void event_record(struct event *event, void *handle) {
    struct stream *stream = resolve(handle);
    pthread_mutex_lock(&lock);
    *event = (struct event){stream, stream->queued};
    pthread_mutex_unlock(&lock);
}

int event_is_complete(struct event *event) {
    pthread_mutex_lock(&lock);
    int complete = event->stream->completed >= event->place;
    pthread_mutex_unlock(&lock);
    return complete;
}

static void await_and_free(void *argument) {
    struct event *event = argument;
    pthread_mutex_lock(&lock);
    while (event->stream->completed < event->place) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
    free(event);
}

void stream_wait_event(void *handle, struct event *event) {
    if (!event_is_complete(event))
        stream_enqueue(handle, await_and_free, memcpy(event_create(), event, sizeof *event));
}

void stream_synchronize(void *handle) {
    struct event *event = event_create();
    event_record(event, handle);
    await_and_free(event);
}

void device_synchronize(void) {
    pthread_mutex_lock(&lock);
    for (struct stream *stream = streams; stream; stream = stream->next)
        for (long goal = stream->queued; stream->completed < goal;) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
}

struct copy {
    void *target, *source;
    size_t bytes;
    int delay;
};

static void run_copy(void *argument) {
    struct copy *copy = argument;
    if (copy->delay) usleep(copy->delay);
    memcpy(copy->target, copy->source, copy->bytes);
    free(copy);
}

/* With a delay, in microseconds, it stands for a long computation. */
void stream_copy(void *handle, void *target, void *source, size_t bytes, int delay) {
    struct copy *copy = malloc(sizeof *copy);
    *copy = (struct copy){target, source, bytes, delay};
    stream_enqueue(handle, run_copy, copy);
}

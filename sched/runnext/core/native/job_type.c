/* The type Job: reading a graph from Python, calling back into it, and raising its errors. */

#include "module.h"

#define CAPSULE_NAME "runnext.tiles"
/* The main thread looks for signals between tiles, so Ctrl-C leaves the job intact. */
#define SIGNAL_CHECK_NANOSECONDS 40000000

typedef struct JobObject JobObject;

typedef struct {
    Work work;
    PyObject *callable; /* borrowed from the job's works */
    JobObject *owner;
} Callback;

struct JobObject {
    PyObject_HEAD
    Job *job;
    PyObject *works;
    PyObject *memory;             /* whatever the works point into */
    Callback *callbacks;          /* by node */
    PyObject *_Atomic engine;     /* the one that it is bound to; set once */
    PyObject *error;              /* written by the tile that failed the job, before that ends */
    _Atomic unsigned long main_thread; /* its id, once it has been a caller */
};

static PyObject *take_exception(void)
{
#if PY_VERSION_HEX >= 0x030C0000
    return PyErr_GetRaisedException();
#else
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
#endif
}

/* Ctrl-C is no failure of the job. It stays set on the main thread, for `run_job` to return. */
static int call_back(void *work, int64_t tile)
{
    Callback *callback = work;
    JobObject *self = callback->owner;
    int status = 0;
    PyGILState_STATE gil = PyGILState_Ensure();
    bool is_main = self->main_thread == PyThread_get_thread_ident();
    if (is_main && PyErr_CheckSignals()) {
        status = TILE_INTERRUPTED;
    } else if (self->job->outcome == UNDECIDED) { /* the wait for the GIL may have been long */
        PyObject *result = PyObject_CallFunction(callback->callable, "L", (long long)tile);
        if (result)
            Py_DECREF(result);
        else if (is_main && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt))
            status = TILE_INTERRUPTED;
        else if (job_decide(self->job, FAILED))
            self->error = take_exception();
        else
            PyErr_Clear();
    }
    PyGILState_Release(gil);
    return engine_is_inherited(self->job->engine) ? TILE_INTERRUPTED : status;
}

static void release_owner(void *owner)
{
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_DECREF((PyObject *)owner);
    PyGILState_Release(gil);
}

static bool refuse(PyObject *type, const char *problem, Py_ssize_t index)
{
    PyErr_Format(type, "node %zd %s", index, problem);
    return false;
}

static bool read_work(JobObject *self, Py_ssize_t index, PyObject *work)
{
    Node *node = &self->job->nodes[index];
    PyTuple_SET_ITEM(self->works, index, Py_NewRef(work));
    if (PyCapsule_IsValid(work, CAPSULE_NAME)) {
        node->work = PyCapsule_GetPointer(work, CAPSULE_NAME);
        return true;
    }
    if (!PyCallable_Check(work))
        return refuse(PyExc_TypeError, "needs a callable or a capsule of tiles", index);
    self->callbacks[index] = (Callback){{call_back}, work, self};
    node->work = &self->callbacks[index].work;
    self->job->may_block = true;
    return true;
}

/* `nodes` has the right form, and `edges` has room for all. */
static bool read_nodes(JobObject *self, PyObject *nodes, Edge *edges)
{
    Py_ssize_t all_tiles = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(nodes); i++) {
        PyObject *node = PyTuple_GET_ITEM(nodes, i), *after = PyTuple_GET_ITEM(node, 2);
        Py_ssize_t tiles = PyNumber_AsSsize_t(PyTuple_GET_ITEM(node, 1), NULL);
        if (PyErr_Occurred() || !read_work(self, i, PyTuple_GET_ITEM(node, 0)))
            return false;
        if (tiles < 1)
            return refuse(PyExc_ValueError, "needs at least one tile", i);
        if ((size_t)tiles > MAX_TILES - (size_t)all_tiles)
            return refuse(PyExc_OverflowError, "gives the job too many tiles", i);
        all_tiles += tiles;
        self->job->nodes[i].tiles = (uint32_t)tiles;
        for (Py_ssize_t j = 0; j < PyTuple_GET_SIZE(after); j++) {
            Py_ssize_t input = PyNumber_AsSsize_t(PyTuple_GET_ITEM(after, j), NULL);
            if (PyErr_Occurred())
                return false;
            if (input < 0 || input >= i)
                return refuse(PyExc_ValueError, "can only come after earlier nodes", i);
            *edges++ = (Edge){(uint32_t)input, (uint32_t)i};
        }
    }
    return true;
}

static bool read_graph(JobObject *self, PyObject *nodes)
{
    Py_ssize_t count = PyTuple_GET_SIZE(nodes);
    size_t edge_count = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *node = PyTuple_GET_ITEM(nodes, i);
        if (!PyTuple_Check(node) || PyTuple_GET_SIZE(node) != 3 ||
            !PyTuple_Check(PyTuple_GET_ITEM(node, 2)))
            return refuse(PyExc_TypeError, "must be a tuple of work, tiles and a tuple", i);
        edge_count += PyTuple_GET_SIZE(PyTuple_GET_ITEM(node, 2));
        if (edge_count + i >= UINT32_MAX)
            return refuse(PyExc_OverflowError, "makes the job too large", i);
    }
    Edge *edges = PyMem_New(Edge, edge_count);
    self->callbacks = PyMem_New(Callback, count);
    self->works = PyTuple_New(count);
    self->job = job_new((uint32_t)count);
    bool is_read = edges && self->callbacks && self->works && self->job &&
                   read_nodes(self, nodes, edges) &&
                   job_seal(self->job, edges, (uint32_t)edge_count);
    PyMem_Free(edges);
    if (!is_read && !PyErr_Occurred())
        PyErr_NoMemory();
    return is_read;
}

static PyObject *Job_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"nodes", "timed", "memory", NULL};
    PyObject *sequence, *memory = NULL;
    int is_timed = 0;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O|pO:Job", names, &sequence, &is_timed,
                                     &memory))
        return NULL;
    PyObject *nodes = PySequence_Tuple(sequence);
    JobObject *self = nodes ? (JobObject *)type->tp_alloc(type, 0) : NULL;
    if (self && read_graph(self, nodes)) {
        self->memory = Py_XNewRef(memory);
        self->job->is_timed = is_timed;
        self->job->owner = self;
        self->job->release_owner = release_owner;
    } else {
        Py_CLEAR(self);
    }
    Py_XDECREF(nodes);
    return (PyObject *)self;
}

static int Job_traverse(PyObject *object, visitproc visit, void *arg)
{
    JobObject *self = (JobObject *)object;
    Py_VISIT(self->works);
    Py_VISIT(self->memory);
    Py_VISIT(self->error);
    return 0;
}

/* There is no `tp_clear`: as with a tuple, any cycle also passes through something mutable. */
static void Job_dealloc(PyObject *object)
{
    JobObject *self = (JobObject *)object;
    PyObject_GC_UnTrack(self);
    if (self->job)
        job_release(self->job);
    PyMem_Free(self->callbacks);
    Py_XDECREF(self->works);
    Py_XDECREF(self->memory);
    Py_XDECREF(self->error);
    Py_XDECREF(atomic_load(&self->engine));
    Py_TYPE(object)->tp_free(object);
}

static PyObject *Job_cancel(PyObject *self, PyObject *Py_UNUSED(none))
{
    job_decide(((JobObject *)self)->job, CANCELLED);
    Py_RETURN_NONE;
}

static PyObject *Job_seconds(PyObject *self, PyObject *Py_UNUSED(none))
{
    Job *job = ((JobObject *)self)->job;
    PyObject *list = PyList_New(job->node_count);
    for (uint32_t i = 0; list && i < job->node_count; i++) {
        PyObject *seconds = PyFloat_FromDouble(job->nodes[i].nanoseconds * 1e-9);
        if (seconds)
            PyList_SET_ITEM(list, i, seconds);
        else
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *Job_stretches(PyObject *self, PyObject *clock)
{
    Job *job = ((JobObject *)self)->job;
    PyObject *now = PyObject_CallNoArgs(clock);
    double origin = now ? PyFloat_AsDouble(now) - clock_now() * 1e-9 : 0;
    Py_XDECREF(now);
    PyObject *list = PyErr_Occurred() ? NULL : PyList_New(0);
    for (uint32_t i = 0; job->has_ended && i < job->lane_count; i++) {
        for (size_t j = 0; list && j < job->lanes[i].stretch_count; j++) {
            Stretch each = job->lanes[i].stretches[j];
            PyObject *item = Py_BuildValue("kdd", (unsigned long)each.thread,
                                           origin + each.start * 1e-9, origin + each.end * 1e-9);
            if (!item || PyList_Append(list, item))
                Py_CLEAR(list);
            Py_XDECREF(item);
        }
    }
    return list;
}

static PyObject *Job_width(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromUnsignedLong(((JobObject *)self)->job->width);
}

PyTypeObject JobType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "runnext.core.native._queues.Job",
    .tp_basicsize = sizeof(JobObject),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = Job_new,
    .tp_traverse = Job_traverse,
    .tp_dealloc = Job_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"cancel", Job_cancel, METH_NOARGS, NULL},
        {"seconds", Job_seconds, METH_NOARGS, NULL},
        {"stretches", Job_stretches, METH_O, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){{"width", Job_width, NULL, NULL, NULL}, {0}},
};

/* Of a job that has ended: True, or False if it was cancelled, or else its error. */
static PyObject *report(JobObject *self)
{
    Outcome outcome = self->job->outcome;
    if (outcome == OUT_OF_MEMORY)
        return PyErr_NoMemory();
    if (outcome == FAILED) {
        PyErr_SetObject((PyObject *)Py_TYPE(self->error), self->error);
        return NULL;
    }
    return PyBool_FromLong(outcome == SUCCEEDED);
}

static PyObject *report_fork(void)
{
    return PyErr_Format(PyExc_RuntimeError, "the job was unfinished when the process forked");
}

static Engine *bind_engine(JobObject *self, PyObject *offered)
{
    PyObject *bound = NULL;
    if (atomic_compare_exchange_strong(&self->engine, &bound, offered))
        bound = Py_NewRef(offered);
    return ((EngineObject *)bound)->engine;
}

PyObject *run_job(PyObject *offered, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 3 || !Py_IS_TYPE(arguments[0], &JobType))
        return PyErr_Format(PyExc_TypeError, "run takes a job and two flags");
    JobObject *self = (JobObject *)arguments[0];
    bool is_external = arguments[1] == Py_True, is_main = arguments[2] == Py_True;
    Job *job = self->job;
    if (job->has_ended)
        return report(self);
    Engine *engine = bind_engine(self, offered);
    if (engine_is_inherited(engine))
        return report_fork();
    if (is_main)
        self->main_thread = PyThread_get_thread_ident();
    if (!job_enter(job, engine))
        return PyErr_NoMemory();

    Halt halt;
    do {
        int64_t deadline = is_main ? clock_now() + SIGNAL_CHECK_NANOSECONDS : NEVER;
        PyThreadState *thread = PyEval_SaveThread();
        halt = job_take_part(job, is_external, deadline);
        PyEval_RestoreThread(thread);
    } while (halt == STOPPED && !PyErr_CheckSignals() && !engine_is_inherited(engine));

    if (engine_is_inherited(engine))
        return report_fork();
    Py_INCREF(self); /* before a helper can release it */
    if (!job_leave(job))
        Py_DECREF(self);
    return PyErr_Occurred() ? NULL : report(self);
}

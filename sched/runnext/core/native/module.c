/* The module, and its types Engine and Parker. `_queues.pyi` says what they do. */

#include "module.h"

#define ENGINE(object) (((EngineObject *)(object))->engine)
#define HELPER(object) (&((ParkerObject *)(object))->helper)

typedef struct {
    PyObject_HEAD
    PyObject *engine;
    Helper helper;
} ParkerObject;

static PyObject *Engine_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    int workers, cores;
    PyObject *seed;
    if (!PyArg_ParseTuple(arguments, "iiO:Engine", &workers, &cores, &seed))
        return NULL;
    if (workers < 1 || cores < 1)
        return PyErr_Format(PyExc_ValueError, "an engine needs a worker and a core");
    uint64_t bits = seed == Py_None ? 0 : PyLong_AsUnsignedLongLongMask(seed);
    PyObject *self = PyErr_Occurred() ? NULL : type->tp_alloc(type, 0);
    if (self && !(ENGINE(self) = engine_new(workers, cores, seed != Py_None, bits))) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return self;
}

static void Engine_dealloc(PyObject *self)
{
    if (ENGINE(self))
        engine_free(ENGINE(self));
    Py_TYPE(self)->tp_free(self);
}

static PyObject *Engine_occupy(PyObject *self, PyObject *Py_UNUSED(none))
{
    engine_occupy(ENGINE(self));
    Py_RETURN_NONE;
}

static PyObject *Engine_vacate(PyObject *self, PyObject *Py_UNUSED(none))
{
    engine_vacate(ENGINE(self));
    Py_RETURN_NONE;
}

static PyObject *Engine_counts(PyObject *self, PyObject *Py_UNUSED(none))
{
    Engine *engine = ENGINE(self);
    unsigned long long jobs = engine->jobs_run, tiles = engine->tiles_run;
    unsigned long long steals = engine->steals, slot_hits = engine->slot_hits;
    unsigned long long nodes = engine->nodes_run;
    return Py_BuildValue("KKKKK", jobs, tiles, steals, slot_hits, nodes);
}

static PyObject *Engine_parker(PyObject *self, PyObject *Py_UNUSED(none))
{
    ParkerObject *parker = PyObject_New(ParkerObject, &ParkerType);
    if (parker) {
        parker->engine = Py_NewRef(self);
        helper_init(&parker->helper, ENGINE(self));
    }
    return (PyObject *)parker;
}

PyTypeObject EngineType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "runnext.core.native._queues.Engine",
    .tp_basicsize = sizeof(EngineObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Engine_new,
    .tp_dealloc = Engine_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"occupy", Engine_occupy, METH_NOARGS, NULL},
        {"vacate", Engine_vacate, METH_NOARGS, NULL},
        {"counts", Engine_counts, METH_NOARGS, NULL},
        {"parker", Engine_parker, METH_NOARGS, NULL},
        {"run", (PyCFunction)(void (*)(void))run_job, METH_FASTCALL, NULL},
        {0},
    },
};

static void Parker_dealloc(PyObject *self)
{
    helper_destroy(HELPER(self));
    Py_DECREF(((ParkerObject *)self)->engine);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *Parker_unpark(PyObject *self, PyObject *Py_UNUSED(none))
{
    helper_unpark(HELPER(self));
    Py_RETURN_NONE;
}

static PyObject *Parker_is_working(PyObject *self, PyObject *Py_UNUSED(none))
{
    return PyBool_FromLong(HELPER(self)->is_working);
}

static PyObject *Parker_park(PyObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    int64_t deadline = NEVER;
    if (count && arguments[0] != Py_None) {
        double seconds = PyFloat_AsDouble(arguments[0]);
        if (PyErr_Occurred())
            return NULL;
        if (seconds < INT_MAX)
            deadline = clock_now() + (seconds > 0 ? (int64_t)(seconds * 1e9) : 0);
    }
    PyThreadState *thread = PyEval_SaveThread();
    bool is_notified = helper_wait(HELPER(self), deadline);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(is_notified);
}

PyTypeObject ParkerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "runnext.core.native._queues.Parker",
    .tp_basicsize = sizeof(ParkerObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = Parker_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"unpark", Parker_unpark, METH_NOARGS, NULL},
        {"is_working", Parker_is_working, METH_NOARGS, NULL},
        {"park", (PyCFunction)(void (*)(void))Parker_park, METH_FASTCALL, NULL},
        {0},
    },
};

static int add_types(PyObject *module)
{
    bool has_failed = PyModule_AddType(module, &EngineType) ||
                      PyModule_AddType(module, &ParkerType) || PyModule_AddType(module, &JobType);
    return has_failed ? -1 : 0;
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "runnext.core.native._queues",
    .m_slots = (PyModuleDef_Slot[]){
        {Py_mod_exec, add_types},
#ifdef Py_mod_multiple_interpreters
        {Py_mod_multiple_interpreters, Py_MOD_MULTIPLE_INTERPRETERS_NOT_SUPPORTED},
#endif
#ifdef Py_mod_gil
        {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
        {0},
    },
};

PyMODINIT_FUNC PyInit__queues(void) { return PyModuleDef_Init(&definition); }

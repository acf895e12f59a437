/* What Python calls. Every object is a capsule, whose context is what it keeps alive. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

static const char STAGE[] = "runnext.stage", CODE[] = "runnext.code", RUN[] = "runnext.run",
                  TILES[] = "runnext.tiles";

/* What the stages of one run share. Its flags, scalars and partial results follow it. */
typedef struct {
    word nodes;
    atomic_uchar *flags;
    char *scalars, *partials;
} Run;

/* NumPy's, as `ufunc._get_strided_loop` documents it for a capsule of this name. */
static const char CALL_INFO[] = "numpy_1.24_ufunc_call_info";
typedef struct {
    LoopFunction *function;
    void *context, *data;
    unsigned char needs_python, raises_no_flags;
} CallInfo;

static void release(PyObject *capsule)
{
    free(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

/* A capsule that owns `bytes` of new memory. */
static PyObject *allocate(const char *name, size_t bytes, PyObject *kept, void **memory)
{
    if (!(*memory = malloc(bytes)))
        return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(*memory, name, release);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_XNewRef(kept));
    else
        free(*memory);
    return capsule;
}

static bool read_words(PyObject *numbers, word *words)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(numbers); i++)
        if ((words[i] = PyLong_AsSsize_t(PyTuple_GET_ITEM(numbers, i))) == -1 && PyErr_Occurred())
            return false;
    return true;
}

static PyObject *make_code(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *words, *owners;
    void *code;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &words, &owners))
        return NULL;
    PyObject *capsule = allocate(CODE, PyTuple_GET_SIZE(words) * sizeof(word), owners, &code);
    if (capsule && !read_words(words, code))
        Py_CLEAR(capsule);
    return capsule;
}

static PyObject *make_stage(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *words, *code;
    void *memory;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &words, &code))
        return NULL;
    Code *plain = PyCapsule_GetPointer(code, CODE);
    PyObject *codes = plain ? Py_BuildValue("[O]", code) : NULL;
    if (!codes)
        return NULL;
    size_t bytes = sizeof(Stage) + PyTuple_GET_SIZE(words) * sizeof(word);
    PyObject *capsule = allocate(STAGE, bytes, codes, &memory);
    Py_DECREF(codes);
    if (!capsule)
        return NULL;
    Stage *stage = memory;
    stage->grid = (Grid *)(stage + 1);
    stage->plain = plain;
    atomic_init(&stage->compiled, NULL);
    atomic_init(&stage->pause, 0);
    if (!read_words(words, (word *)stage->grid))
        Py_CLEAR(capsule);
    return capsule;
}

static PyObject *swap_in(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule, *code;
    if (!PyArg_ParseTuple(args, "OO", &capsule, &code))
        return NULL;
    Stage *stage = PyCapsule_GetPointer(capsule, STAGE);
    Code *compiled = stage ? PyCapsule_GetPointer(code, CODE) : NULL;
    if (!compiled || PyList_Append(PyCapsule_GetContext(capsule), code) < 0)
        return NULL;
    atomic_store_explicit(&stage->compiled, compiled, memory_order_release);
    Py_RETURN_NONE;
}

static bool read_scalars(PyObject *scalars, char *to)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(scalars); i++) {
        Py_buffer view;
        if (PyObject_GetBuffer(PyTuple_GET_ITEM(scalars, i), &view, PyBUF_SIMPLE) < 0)
            return false;
        bool fits = view.len <= SCALAR_BYTES;
        if (fits)
            memcpy(to + i * SCALAR_BYTES, view.buf, view.len);
        PyBuffer_Release(&view);
        if (!fits) {
            PyErr_SetString(PyExc_ValueError, "a scalar must be a single number");
            return false;
        }
    }
    return true;
}

static size_t whole_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }

static PyObject *make_run(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *scalars;
    Py_ssize_t nodes, partial_bytes;
    void *memory;
    if (!PyArg_ParseTuple(args, "nO!n", &nodes, &PyTuple_Type, &scalars, &partial_bytes))
        return NULL;
    size_t scalars_at = whole_lines(sizeof(Run) + nodes * sizeof(atomic_uchar));
    size_t partials_at = scalars_at + whole_lines(PyTuple_GET_SIZE(scalars) * SCALAR_BYTES + 64);
    PyObject *capsule = allocate(RUN, partials_at + partial_bytes, NULL, &memory);
    if (!capsule)
        return NULL;
    Run *run = memory;
    char *bytes = memory;
    *run = (Run){nodes, (atomic_uchar *)(run + 1), bytes + scalars_at, bytes + partials_at};
    for (word node = 0; node < nodes; node++)
        atomic_init(&run->flags[node], 0);
    if (!read_scalars(scalars, run->scalars))
        Py_CLEAR(capsule);
    return capsule;
}

static bool find_origins(const Grid *grid, const Run *run, PyObject *addresses, char **origins)
{
    for (word i = 0; i < grid->operands; i++) {
        const Operand *operand = operand_of(grid, i);
        char *base = operand->base == IN_SCALARS ? run->scalars : run->partials;
        if (operand->base >= 0) {
            PyObject *address = PySequence_GetItem(addresses, operand->base);
            if (!address)
                return false;
            base = PyLong_AsVoidPtr(address);
            Py_DECREF(address);
            if (!base && PyErr_Occurred())
                return false;
        }
        origins[i] = base + operand->offset;
    }
    return true;
}

static PyObject *make_tiles(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *stage_capsule, *run_capsule, *addresses;
    void *memory;
    if (!PyArg_ParseTuple(args, "OOO", &stage_capsule, &run_capsule, &addresses))
        return NULL;
    Stage *stage = PyCapsule_GetPointer(stage_capsule, STAGE);
    Run *run = stage ? PyCapsule_GetPointer(run_capsule, RUN) : NULL;
    PyObject *kept = run ? PyTuple_Pack(2, stage_capsule, run_capsule) : NULL;
    if (!kept)
        return NULL;
    size_t bytes = sizeof(Tiles) + stage->grid->operands * sizeof(char *);
    PyObject *capsule = allocate(TILES, bytes, kept, &memory);
    Py_DECREF(kept);
    if (!capsule)
        return NULL;
    Tiles *tiles = memory;
    tiles->run = run_tile;
    tiles->stage = stage;
    tiles->flags = run->flags;
    if (!find_origins(stage->grid, run, addresses, tiles->origins))
        Py_CLEAR(capsule);
    return capsule;
}

static PyObject *run_one(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule;
    Py_ssize_t tile;
    if (!PyArg_ParseTuple(args, "On", &capsule, &tile))
        return NULL;
    Tiles *tiles = PyCapsule_GetPointer(capsule, TILES);
    if (!tiles)
        return NULL;
    const Grid *grid = tiles->stage->grid;
    if (tile < 0 || tile > (grid->chunks - 1) / grid->tile_chunks)
        return PyErr_Format(PyExc_IndexError, "there is no tile %zd", tile);
    PyThreadState *thread = PyEval_SaveThread();
    int status = tiles->run(tiles, tile);
    PyEval_RestoreThread(thread);
    return status ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

static PyObject *flags_of(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    Run *run = PyCapsule_GetPointer(capsule, RUN);
    PyObject *flags = run ? PyBytes_FromStringAndSize(NULL, run->nodes) : NULL;
    for (word node = 0; flags && node < run->nodes; node++)
        PyBytes_AS_STRING(flags)[node] = atomic_load(&run->flags[node]);
    return flags;
}

static PyObject *read_call_info(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    CallInfo *info = PyCapsule_GetPointer(capsule, CALL_INFO);
    if (!info)
        return NULL;
    return Py_BuildValue("nnnii", (Py_ssize_t)info->function, (Py_ssize_t)info->context,
                         (Py_ssize_t)info->data, info->needs_python, info->raises_no_flags);
}

static PyObject *find_loop(PyObject *Py_UNUSED(module), PyObject *text)
{
    const NamedLoop *tables[] = {move_loops, half_loops, cast_loops, search_loops};
    const char *name = PyUnicode_AsUTF8(text);
    if (!name)
        return NULL;
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
        for (const NamedLoop *loop = tables[i]; loop->name; loop++)
            if (!strcmp(loop->name, name))
                return PyLong_FromSsize_t((Py_ssize_t)loop->function);
    return PyLong_FromLong(0);
}

static PyMethodDef methods[] = {
    {"make_code", make_code, METH_VARARGS, NULL},
    {"make_stage", make_stage, METH_VARARGS, NULL},
    {"swap_in", swap_in, METH_VARARGS, NULL},
    {"make_run", make_run, METH_VARARGS, NULL},
    {"make_tiles", make_tiles, METH_VARARGS, NULL},
    {"run_tile", run_one, METH_VARARGS, NULL},
    {"flags_of", flags_of, METH_O, NULL},
    {"read_call_info", read_call_info, METH_O, NULL},
    {"find_loop", find_loop, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {
#ifdef Py_mod_gil
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "runnext_devices.cpu._kernels",
    .m_methods = methods,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&definition); }

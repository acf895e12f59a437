/* What Python calls. Every object is a capsule, whose context is what it keeps alive. */
#include "module.h"
#include "routines.h"

static const char CODE[] = "runnext.code";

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

PyObject *allocate(const char *name, size_t bytes, PyObject *kept, void **memory)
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

bool read_words(PyObject *numbers, word *words)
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

static PyObject *read_call_info(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    CallInfo *info = PyCapsule_GetPointer(capsule, CALL_INFO);
    if (!info)
        return NULL;
    return Py_BuildValue("nnnii", (Py_ssize_t)info->function, (Py_ssize_t)info->context,
                         (Py_ssize_t)info->data, info->needs_python, info->raises_no_flags);
}

static PyObject *find_function(PyObject *Py_UNUSED(module), PyObject *text)
{
    const Named *tables[] = {
        move_loops,      half_loops,    cast_loops,     search_loops,  erf_loops,
        power_loops,     join_routines, patch_routines, pool_routines, product_routines,
        gather_routines, softmax_routines,
    };
    const char *name = PyUnicode_AsUTF8(text);
    if (!name)
        return NULL;
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
        for (const Named *entry = tables[i]; entry->name; entry++)
            if (!strcmp(entry->name, name))
                return PyLong_FromVoidPtr(entry->function);
    return PyLong_FromLong(0);
}

static PyObject *stream_arrays(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *arrays[3];
    if (!PyArg_UnpackTuple(args, "stream_product", 3, 3, arrays, arrays + 1, arrays + 2))
        return NULL;
    Py_buffer views[3];
    Matrix x[3];
    int held = 0;
    for (; held < 3 && PyObject_GetBuffer(arrays[held], views + held, PyBUF_STRIDES) == 0; held++)
        x[held] = (Matrix){views[held].buf, views[held].strides[0], views[held].strides[1]};
    PyObject *answer = NULL;
    if (held == 3) {
        word m = views[0].shape[0], k = views[0].shape[1], n = views[1].shape[1];
        PyThreadState *state = PyEval_SaveThread();
        Attempt attempt = stream_product(x[0], x[1], x[2], m, k, n);
        PyEval_RestoreThread(state);
        answer = attempt == OUT_OF_MEMORY ? PyErr_NoMemory() : PyBool_FromLong(attempt != DECLINED);
    }
    while (held)
        PyBuffer_Release(views + --held);
    return answer;
}

static PyMethodDef methods[] = {
    {"make_code", make_code, METH_VARARGS, NULL},
    {"make_stage", make_stage, METH_VARARGS, NULL},
    {"swap_in", swap_in, METH_VARARGS, NULL},
    {"make_template", make_template, METH_VARARGS, NULL},
    {"bind", (PyCFunction)(void (*)(void))bind_run, METH_FASTCALL, NULL},
    {"run_serially", (PyCFunction)(void (*)(void))run_serially, METH_FASTCALL, NULL},
    {"run_tile", run_one, METH_VARARGS, NULL},
    {"flags_of", flags_of, METH_O, NULL},
    {"addresses_of", (PyCFunction)(void (*)(void))addresses_of, METH_FASTCALL, NULL},
    {"form_of", (PyCFunction)(void (*)(void))form_of, METH_FASTCALL, NULL},
    {"read_call_info", read_call_info, METH_O, NULL},
    {"find_function", find_function, METH_O, NULL},
    {"stream_product", stream_arrays, METH_VARARGS, NULL},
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

PyMODINIT_FUNC PyInit__kernels(void)
{
    base_name = PyUnicode_InternFromString("base");
    return base_name ? PyModuleDef_Init(&definition) : NULL;
}

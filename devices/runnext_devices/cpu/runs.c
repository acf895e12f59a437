/* Binding a program's stages to the addresses and scalars of one run. */
#include "module.h"

#include <float.h>
#include <math.h>

static const char TEMPLATE[] = "runnext.template", RUN[] = "runnext.run", TILES[] = "runnext.tiles";

enum { OTHER, DOUBLE, SINGLE, INT64 };

/* Where one of a run's scalars goes. */
typedef struct {
    word slot, kind, at;
} ScalarPlace;

/* Where a stage finds its kernel's flags, scalars and partial results. */
typedef struct {
    word flags, scalars, partials;
} Offsets;

/* Offsets count from the start of a run's memory, which begins as a copy of `image`. */
typedef struct {
    word nodes, bytes, places, stages;
    word rest[]; /* the places, and then each stage's offsets */
} Words;

typedef struct {
    PyObject *image, *dtypes; /* borrowed from the capsule's context, as the stages are */
    Words *words;
    word tiles_bytes;
    Stage *stages[];
} Template;

typedef struct {
    const Template *template;
    char *memory, *tiles;
} Run;

static word tiles_bytes(const Stage *stage)
{
    return sizeof(Tiles) + stage->grid->operands * sizeof(char *);
}

static word tile_count(const Grid *grid) { return (grid->chunks - 1) / grid->tile_chunks + 1; }

PyObject *make_template(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *words, *stages, *image, *dtypes;
    void *memory;
    if (!PyArg_ParseTuple(args, "O!O!SO!", &PyTuple_Type, &words, &PyTuple_Type, &stages, &image,
                          &PyTuple_Type, &dtypes))
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(stages);
    size_t bytes = sizeof(Template) + (count + PyTuple_GET_SIZE(words)) * sizeof(word);
    PyObject *kept = PyTuple_Pack(3, stages, image, dtypes);
    PyObject *capsule = kept ? allocate(TEMPLATE, bytes, kept, &memory) : NULL;
    Py_XDECREF(kept);
    if (!capsule)
        return NULL;
    Template *template = memory;
    *template = (Template){image, dtypes, (Words *)(template->stages + count), 0};
    bool is_read = read_words(words, (word *)template->words);
    for (Py_ssize_t i = 0; is_read && i < count; i++) {
        template->stages[i] = PyCapsule_GetPointer(PyTuple_GET_ITEM(stages, i), STAGE);
        if ((is_read = template->stages[i]))
            template->tiles_bytes += tiles_bytes(template->stages[i]);
    }
    if (!is_read)
        Py_CLEAR(capsule);
    return capsule;
}

/* The common conversions, where they can neither overflow nor round twice. */
static bool convert_plainly(PyObject *value, word kind, char *to)
{
    double real;
    if (PyLong_CheckExact(value)) {
        int overflow;
        int64_t whole = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (!overflow && kind == INT64)
            return memcpy(to, &whole, sizeof whole);
        if (overflow || whole > 1LL << DBL_MANT_DIG || whole < -(1LL << DBL_MANT_DIG))
            return false;
        real = (double)whole;
    } else if (PyFloat_Check(value)) {
        real = PyFloat_AS_DOUBLE(value);
    } else {
        return false;
    }
    if (kind == DOUBLE)
        return memcpy(to, &real, sizeof real);
    if (kind != SINGLE || !islessequal(fabs(real), FLT_MAX))
        return false;
    float single = (float)real;
    return memcpy(to, &single, sizeof single);
}

static bool convert_by(PyObject *convert, PyObject *value, PyObject *dtype, char *to)
{
    Py_buffer view;
    PyObject *scalar = PyObject_CallFunctionObjArgs(convert, value, dtype, NULL);
    bool is_read = scalar && PyObject_GetBuffer(scalar, &view, PyBUF_SIMPLE) == 0;
    Py_XDECREF(scalar);
    if (!is_read)
        return false;
    bool fits = view.len <= SCALAR_BYTES;
    if (fits)
        memcpy(to, view.buf, view.len);
    else
        PyErr_SetString(PyExc_ValueError, "a scalar must be a single number");
    PyBuffer_Release(&view);
    return fits;
}

static bool place_scalars(const Run *run, PyObject *scalars, PyObject *convert)
{
    const Words *words = run->template->words;
    const ScalarPlace *places = (const ScalarPlace *)words->rest;
    for (word i = 0; i < words->places; i++) {
        PyObject *value = PyTuple_GetItem(scalars, places[i].slot);
        PyObject *dtype = PyTuple_GET_ITEM(run->template->dtypes, i);
        char *to = run->memory + places[i].at;
        if (!value ||
            !(convert_plainly(value, places[i].kind, to) || convert_by(convert, value, dtype, to)))
            return false;
    }
    return true;
}

static bool find_origins(const Run *run, const Offsets *own, PyObject *addresses, Tiles *tiles)
{
    const Grid *grid = tiles->stage->grid;
    for (word i = 0; i < grid->operands; i++) {
        const Operand *operand = operand_of(grid, i);
        char *base = run->memory + (operand->base == IN_SCALARS ? own->scalars : own->partials);
        if (operand->base >= 0) {
            PyObject *address = PyTuple_GetItem(addresses, operand->base);
            if (!address || (!(base = PyLong_AsVoidPtr(address)) && PyErr_Occurred()))
                return false;
        }
        tiles->origins[i] = base + operand->offset;
    }
    return true;
}

/* `args` are a template, the addresses, the scalars and their converter. */
static PyObject *make_run(PyObject *const *args, Py_ssize_t count, Run **made)
{
    if (count != 4)
        return PyErr_Format(PyExc_TypeError, "a run takes four arguments");
    const Template *template = PyCapsule_GetPointer(args[0], TEMPLATE);
    if (!template)
        return NULL;
    const Words *words = template->words;
    void *memory;
    size_t bytes = sizeof(Run) + template->tiles_bytes + SCALAR_BYTES + words->bytes;
    PyObject *capsule = allocate(RUN, bytes, args[0], &memory);
    if (!capsule)
        return NULL;
    Run *run = *made = memory;
    char *next = (char *)(run + 1), *end = next + template->tiles_bytes;
    *run = (Run){template, end + -(uintptr_t)end % SCALAR_BYTES, next};
    memcpy(run->memory, PyBytes_AS_STRING(template->image), PyBytes_GET_SIZE(template->image));
    const Offsets *offsets = (const Offsets *)((const ScalarPlace *)words->rest + words->places);
    bool is_bound = place_scalars(run, args[2], args[3]);
    for (word i = 0; is_bound && i < words->stages; i++) {
        Tiles *tiles = (Tiles *)next;
        *tiles = (Tiles){run_tile, template->stages[i],
                         (atomic_uchar *)run->memory + offsets[i].flags};
        is_bound = find_origins(run, &offsets[i], args[1], tiles);
        next += tiles_bytes(tiles->stage);
    }
    if (!is_bound)
        Py_CLEAR(capsule);
    return capsule;
}

static void release_run(PyObject *tiles) { Py_DECREF((PyObject *)PyCapsule_GetContext(tiles)); }

PyObject *bind_run(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    Run *run;
    PyObject *capsule = make_run(args, count, &run);
    if (!capsule)
        return NULL;
    PyObject *stages = PyList_New(run->template->words->stages);
    char *next = run->tiles;
    for (word i = 0; stages && i < PyList_GET_SIZE(stages); i++) {
        PyObject *tiles = PyCapsule_New(next, TILES, release_run);
        if (tiles) {
            PyCapsule_SetContext(tiles, Py_NewRef(capsule));
            PyList_SET_ITEM(stages, i, tiles);
        } else {
            Py_CLEAR(stages);
        }
        next += tiles_bytes(run->template->stages[i]);
    }
    PyObject *pair = stages ? PyTuple_Pack(2, capsule, stages) : NULL;
    Py_XDECREF(stages);
    Py_DECREF(capsule);
    return pair;
}

static PyObject *flags_in(const Run *run)
{
    word nodes = run->template->words->nodes, first = 0;
    atomic_uchar *raised = (atomic_uchar *)run->memory;
    while (first < nodes && !atomic_load(&raised[first]))
        first++;
    PyObject *flags = PyBytes_FromStringAndSize(NULL, first < nodes ? nodes : 0);
    for (word node = 0; flags && first < nodes && node < nodes; node++)
        PyBytes_AS_STRING(flags)[node] = atomic_load(&raised[node]);
    return flags;
}

PyObject *flags_of(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    Run *run = PyCapsule_GetPointer(capsule, RUN);
    return run ? flags_in(run) : NULL;
}

PyObject *run_serially(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    Run *run;
    PyObject *capsule = make_run(args, count, &run);
    if (!capsule)
        return NULL;
    int status = 0;
    char *next = run->tiles;
    PyThreadState *thread = PyEval_SaveThread();
    for (word i = 0; !status && i < run->template->words->stages; i++) {
        const Stage *stage = run->template->stages[i];
        for (word tile = 0; !status && tile < tile_count(stage->grid); tile++)
            status = run_tile(next, tile);
        next += tiles_bytes(stage);
    }
    PyEval_RestoreThread(thread);
    PyObject *flags = status ? PyErr_NoMemory() : flags_in(run);
    Py_DECREF(capsule);
    return flags;
}

PyObject *run_one(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule;
    Py_ssize_t tile;
    if (!PyArg_ParseTuple(args, "On", &capsule, &tile))
        return NULL;
    Tiles *tiles = PyCapsule_GetPointer(capsule, TILES);
    if (!tiles)
        return NULL;
    if (tile < 0 || tile >= tile_count(tiles->stage->grid))
        return PyErr_Format(PyExc_IndexError, "there is no tile %zd", tile);
    PyThreadState *thread = PyEval_SaveThread();
    int status = tiles->run(tiles, tile);
    PyEval_RestoreThread(thread);
    return status ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

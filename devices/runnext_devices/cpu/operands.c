/* Reading what a program has to know of its arrays, through the buffer protocol. */
#include "module.h"

enum { MAX_ARRAYS = 64, MAX_FORM_WORDS = 1024 };

PyObject *addresses_of(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    PyObject *addresses = PyTuple_New(count);
    for (Py_ssize_t i = 0; addresses && i < count; i++) {
        Py_buffer view;
        PyObject *address = NULL;
        if (PyObject_GetBuffer(args[i], &view, PyBUF_STRIDES) == 0) {
            address = PyLong_FromVoidPtr(view.buf);
            PyBuffer_Release(&view);
        }
        if (address)
            PyTuple_SET_ITEM(addresses, i, address);
        else
            Py_CLEAR(addresses);
    }
    return addresses;
}

PyObject *base_name;

typedef struct {
    word first, low, high; /* its first element, and the addresses that it spans */
} Extent;

typedef struct {
    word length, rank;
    word longest[MAX_RANK]; /* of each axis, counted from the last */
    word words[MAX_FORM_WORDS];
} Form;

/* The buffer of a contiguous array may have other strides along an axis of one element. Those
 * move nothing, but they have a say in the memory order of a result. */
static bool add_true_strides(Form *form, PyObject *array)
{
    PyObject *strides = PyObject_GetAttrString(array, "strides");
    bool is_read = strides && read_words(strides, form->words + form->length);
    if (is_read)
        form->length += PyTuple_GET_SIZE(strides);
    Py_XDECREF(strides);
    return is_read;
}

/* Whether anything but a plain array owns its memory, as a map of a file does. -1 on error. */
static int is_foreign(PyObject *array)
{
    PyObject *owner = Py_NewRef(array);
    while (owner && Py_IS_TYPE(owner, Py_TYPE(array))) {
        PyObject *base = PyObject_GetAttr(owner, base_name);
        Py_DECREF(owner);
        owner = base;
    }
    int answer = owner ? owner != Py_None : -1;
    Py_XDECREF(owner);
    return answer;
}

static bool describe(Form *form, PyObject *array, const Py_buffer *view, Extent *extent)
{
    word format = 0;
    size_t letters = strlen(view->format);
    if (!view->len || letters > sizeof format ||
        form->length + 3 * view->ndim + 3 + 2 * MAX_ARRAYS > MAX_FORM_WORDS)
        return false;
    memcpy(&format, view->format, letters);
    form->words[form->length++] = format;
    form->words[form->length++] = 2 * view->ndim + view->readonly;
    *extent = (Extent){(word)view->buf, (word)view->buf, (word)view->buf + view->itemsize};
    while (form->rank < view->ndim)
        form->longest[form->rank++] = 1;
    bool has_single = false;
    for (int axis = 0; axis < view->ndim; axis++) {
        word size = view->shape[axis], stride = view->strides[axis];
        form->words[form->length++] = size;
        form->words[form->length++] = stride;
        *(stride < 0 ? &extent->low : &extent->high) += stride * (size - 1);
        if (size > form->longest[view->ndim - 1 - axis])
            form->longest[view->ndim - 1 - axis] = size;
        has_single |= size == 1;
    }
    return !has_single || add_true_strides(form, array);
}

PyObject *form_of(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count < 2)
        return PyErr_Format(PyExc_TypeError, "form_of takes a size and a flag");
    double fewest = PyFloat_AsDouble(args[0]), elements = 1;
    if (PyErr_Occurred())
        return NULL;
    if (count - 2 > MAX_ARRAYS)
        Py_RETURN_NONE;
    Form form;
    Extent extents[MAX_ARRAYS];
    form.length = form.rank = 0;
    for (word i = 0; i < count - 2; i++) {
        Py_buffer view;
        if (PyObject_GetBuffer(args[i + 2], &view, PyBUF_RECORDS_RO) < 0)
            return NULL;
        bool is_described = describe(&form, args[i + 2], &view, &extents[i]);
        PyBuffer_Release(&view);
        if (!is_described)
            return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
        if (args[1] == Py_True && (form.words[form.length++] = is_foreign(args[i + 2])) < 0)
            return NULL;
        for (word j = 0; args[1] == Py_True && j < i; j++) {
            if (extents[j].low < extents[i].high && extents[i].low < extents[j].high) {
                form.words[form.length++] = -1 - j; /* a format is positive */
                form.words[form.length++] = extents[i].first - extents[j].first;
            }
        }
    }
    for (word axis = 0; axis < form.rank; axis++)
        elements *= form.longest[axis];
    if (elements < fewest)
        Py_RETURN_NONE;
    return PyBytes_FromStringAndSize((char *)form.words, form.length * sizeof(word));
}

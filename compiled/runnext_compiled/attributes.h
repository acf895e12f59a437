/* Attribute access for compiled methods, with the meaning that it has in Python.
 *
 * Each site in the code remembers where a class keeps the slot, or which hot method the class
 * has, under the class's version tag. CPython changes that tag whenever the class or a base is
 * changed, so overrides, properties and patches all hold. Tag 0 means "none", and an empty
 * memory agrees with it on the answer 0: "ask Python".
 *
 * Cython's own typed fields take no lock without the GIL. These go through CPython's there.
 */

#include <Python.h>
#include <structmember.h>

#define INLINE static inline Py_ALWAYS_INLINE
#define WAYS 8 /* classes that a site can remember at once */
#define SLOT(object, offset) (*(PyObject **)((char *)(object) + (offset)))

#ifdef Py_GIL_DISABLED
#if PY_VERSION_HEX < 0x030E0000
#error "without the GIL, the compiled form needs Python 3.14"
#endif
#define READ(kind, place) _Py_atomic_load_##kind(&(place))
#define WRITE(kind, place, value) _Py_atomic_store_##kind(&(place), value)
#define MEMBER(offset) (&(PyMemberDef){"a slot", T_OBJECT_EX, offset})
#else
#define READ(kind, place) (place)
#define WRITE(kind, place, value) ((place) = (value))
#endif

/* Any thread writes these. A tag and its answer share a word, so nobody reads half of each. */
static uint64_t memories[WAYS][SITES];
/* For the first built-in type that a site meets: its descriptor, or None. Never released. */
static PyObject *descriptors[SITES];

/* What instances would find on their class. NULL, with no error, if that is not plain to see. */
static PyObject *find_on_class(PyTypeObject *type, PyObject *name) {
    if (type->tp_getattro != PyObject_GenericGetAttr || type->tp_setattro != PyObject_GenericSetAttr
        || !Py_IS_TYPE(type, &PyType_Type))
        return NULL;
    PyObject *found = PyObject_GetAttr((PyObject *)type, name);
    if (!found)
        PyErr_Clear();
    return found;
}

static uint32_t slot_offset(PyTypeObject *type, PyObject *found) {
    if (!Py_IS_TYPE(found, &PyMemberDescr_Type) || !PyType_IsSubtype(type, PyDescr_TYPE(found)))
        return 0;
    PyMemberDef *member = ((PyMemberDescrObject *)found)->d_member;
    return member->type == T_OBJECT_EX && !member->flags ? (uint32_t)member->offset : 0;
}

static uint32_t place_among(PyObject *methods, PyObject *found) {
    for (uint32_t index = 0; index < PyTuple_GET_SIZE(methods); index++)
        if (PyTuple_GET_ITEM(methods, index) == found)
            return index + 1;
    return 0;
}

static Py_NO_INLINE uint32_t learn(PyTypeObject *type, PyObject *name, int site, PyObject *methods) {
    uint32_t tag = READ(uint, type->tp_version_tag), answer = 0;
    PyObject *found = tag ? find_on_class(type, name) : NULL;
    if (found)
        answer = methods ? place_among(methods, found) : slot_offset(type, found);
    Py_XDECREF(found);
    if (READ(uint, type->tp_version_tag) != tag)
        return 0;
    WRITE(uint64, memories[tag % WAYS][site], (uint64_t)answer << 32 | tag);
    return answer;
}

/* With `methods`, which of them it is, counting from 1. With NULL, the offset of the slot. */
INLINE uint32_t resolve(PyObject *object, PyObject *name, int site, PyObject *methods) {
    uint32_t tag = READ(uint, Py_TYPE(object)->tp_version_tag);
    uint64_t word = READ(uint64, memories[tag % WAYS][site]);
    return (uint32_t)word == tag ? word >> 32 : learn(Py_TYPE(object), name, site, methods);
}

static Py_NO_INLINE void learn_descriptor(PyTypeObject *type, PyObject *name, int site) {
    PyObject *found = type->tp_dictoffset ? NULL : find_on_class(type, name);
    if (!found || !(Py_IS_TYPE(found, &PyMethodDescr_Type) || Py_IS_TYPE(found, &PyGetSetDescr_Type))
        || PyDescr_TYPE(found) != type)
        Py_XSETREF(found, Py_NewRef(Py_None));
    WRITE(ptr, descriptors[site], found);
}

INLINE PyObject *builtin_descriptor(PyObject *object, PyObject *name, int site) {
    PyObject *known = READ(ptr, descriptors[site]);
    if (!known && Py_TYPE(object)->tp_flags & Py_TPFLAGS_IMMUTABLETYPE)
        learn_descriptor(Py_TYPE(object), name, site);
    return known && known != Py_None && PyDescr_TYPE(known) == Py_TYPE(object) ? known : NULL;
}

static Py_NO_INLINE PyObject *load_other(PyObject *object, PyObject *name, int site) {
    PyObject *known = builtin_descriptor(object, name, site);
    if (!known)
        return PyObject_GetAttr(object, name);
    return Py_TYPE(known)->tp_descr_get(known, object, (PyObject *)Py_TYPE(object));
}

/* `object.name` */
INLINE PyObject *load(PyObject *object, PyObject *name, int site) {
    uint32_t offset = resolve(object, name, site, NULL);
    PyObject *value = offset ? READ(ptr, SLOT(object, offset)) : NULL;
    if (!value)
        return load_other(object, name, site);
#ifdef Py_GIL_DISABLED
    /* Any other value may be freed before our reference to it is counted. */
    if (value != Py_None && value != Py_False && value != Py_True)
        return PyMember_GetOne((char *)object, MEMBER(offset));
#endif
    return Py_NewRef(value);
}

/* `object.name = value` */
INLINE int store(PyObject *object, PyObject *name, int site, PyObject *value) {
    uint32_t offset = resolve(object, name, site, NULL);
    if (!offset)
        return PyObject_SetAttr(object, name, value);
#ifdef Py_GIL_DISABLED
    if (READ(ptr, SLOT(object, offset)) == value)
        return 0;
    /* Its lock is also the fence between this write and the thread's next read. */
    return PyMember_SetOne((char *)object, MEMBER(offset), value);
#else
    Py_XSETREF(SLOT(object, offset), Py_NewRef(value));
    return 0;
#endif
}

/* `arguments[0].name(*arguments[1:])` */
INLINE PyObject *call(PyObject *name, int site, PyObject *const *arguments, size_t count) {
    PyObject *known = builtin_descriptor(arguments[0], name, site);
    if (known && Py_IS_TYPE(known, &PyMethodDescr_Type))
        return ((PyMethodDescrObject *)known)->vectorcall(known, arguments, count, NULL);
    return PyObject_VectorcallMethod(name, arguments, count, NULL);
}

#define call_0(name, site, object) call(name, site, (PyObject *[]){object}, 1)
#define call_1(name, site, object, a) call(name, site, (PyObject *[]){object, a}, 2)
#define call_2(name, site, object, a, b) call(name, site, (PyObject *[]){object, a, b}, 3)

/* `object.name(first, *rest)` */
static PyObject *call_spreading(PyObject *name, int site, PyObject *object, PyObject *first, PyObject *rest) {
    PyObject *items = PySequence_Tuple(rest);
    if (!items)
        return NULL;
    size_t count = 2 + PyTuple_GET_SIZE(items);
    PyObject **arguments = PyMem_New(PyObject *, count), *result;
    if (arguments) {
        arguments[0] = object;
        arguments[1] = first;
        memcpy(arguments + 2, PySequence_Fast_ITEMS(items), (count - 2) * sizeof(PyObject *));
        result = call(name, site, arguments, count);
        PyMem_Free(arguments);
    } else
        result = PyErr_NoMemory();
    Py_DECREF(items);
    return result;
}

/* `bool(object)` */
INLINE int is_true(PyObject *object) {
    if (object == Py_True || object == Py_False || object == Py_None)
        return object == Py_True;
    if (PyList_CheckExact(object))
        return PyList_GET_SIZE(object) != 0;
    return PyTuple_CheckExact(object) ? PyTuple_GET_SIZE(object) != 0 : PyObject_IsTrue(object);
}

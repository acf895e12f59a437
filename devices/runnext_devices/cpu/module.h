/* What the files that call Python's API share. `_kernels.pyi` says what the functions do. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

#define STAGE "runnext.stage"

/* module.c */

/* A capsule that owns `bytes` of new memory, and keeps `kept` alive. */
PyObject *allocate(const char *name, size_t bytes, PyObject *kept, void **memory);
bool read_words(PyObject *numbers, word *words);

/* runs.c */

PyObject *make_template(PyObject *module, PyObject *args);
PyObject *bind_run(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *run_serially(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *run_one(PyObject *module, PyObject *args);
PyObject *flags_of(PyObject *module, PyObject *run);

/* operands.c */

extern PyObject *base_name; /* "base", which is set as the module is loaded */

PyObject *addresses_of(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *form_of(PyObject *module, PyObject *const *args, Py_ssize_t count);

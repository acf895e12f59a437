/* The Python face of the queues. Only the files that include this know of Python. */

#pragma once

#include <Python.h>

#include "engine.h"

typedef struct {
    PyObject_HEAD
    Engine *engine;
} EngineObject;

extern PyTypeObject EngineType, ParkerType, JobType;

/* `Engine.run`, which lives with the job. */
PyObject *run_job(PyObject *engine, PyObject *const *arguments, Py_ssize_t count);

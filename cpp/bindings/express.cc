// The smallest blocking calls, bound without pybind11, whose dispatch would be a third of each.

#include <pybind11/pybind11.h>
#include <structmember.h>

#include <array>
#include <cstddef>
#include <memory>

#include "bindings/fast_call.h"
#include "bindings/parts.h"
#include "bindings/python_queue.h"
#include "bindings/shortcut.h"

namespace py = pybind11;

namespace shoal {
namespace {

// Passes for a function: it takes attributes, binds as a method, and is pickled by its name.
struct ShortcutObject {
  PyObject head;
  vectorcallfunc call;
  PyObject* attributes;
  const Shortcut* shortcut;
};

ShortcutObject& unpack(PyObject* self) { return *reinterpret_cast<ShortcutObject*>(self); }

PyObject* call_shortcut(PyObject* self, PyObject* const* arguments, size_t count,
                        PyObject* keywords) {
  const Shortcut& shortcut = *unpack(self).shortcut;
  PyObject* result = result_or_exception(
      [&] { return shortcut.attempt(arguments, PyVectorcall_NARGS(count), keywords); });
  return result != nullptr || PyErr_Occurred() != nullptr
             ? result
             : PyObject_Vectorcall(shortcut.general(), arguments, count, keywords);
}

PyObject* new_shortcut(PyTypeObject* type, PyObject* arguments, PyObject* /*keywords*/) {
  return result_or_exception([&] {
    auto shortcut = std::make_unique<Shortcut>(py::handle(arguments)[py::int_(0)]);
    py::object self = owned(PyType_GenericAlloc(type, 0));
    unpack(self.ptr()).call = call_shortcut;
    unpack(self.ptr()).shortcut = shortcut.release();
    return self;
  });
}

void free_shortcut(PyObject* self) {
  const py::handle type = py::type::handle_of(self);
  delete unpack(self).shortcut;
  Py_XDECREF(unpack(self).attributes);
  PyObject_Free(self);
  type.dec_ref();
}

PyObject* bind_shortcut(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  return instance == nullptr ? Py_NewRef(self) : PyMethod_New(self, instance);
}

PyObject* reduce_shortcut(PyObject* self, PyObject* /*none*/) {
  return PyObject_GetAttrString(self, "__qualname__");
}

py::object make_shortcut_type() {
  static std::array<PyMemberDef, 3> members{
      {{"__vectorcalloffset__", T_PYSSIZET, offsetof(ShortcutObject, call), READONLY, nullptr},
       {"__dictoffset__", T_PYSSIZET, offsetof(ShortcutObject, attributes), READONLY, nullptr}}};
  static std::array<PyGetSetDef, 2> properties{
      {{"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}}};
  static std::array<PyMethodDef, 2> methods{
      {{"__reduce__", reduce_shortcut, METH_NOARGS, nullptr}}};
  std::array<PyType_Slot, 8> slots{{{Py_tp_new, reinterpret_cast<void*>(new_shortcut)},
                                    {Py_tp_dealloc, reinterpret_cast<void*>(free_shortcut)},
                                    {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                    {Py_tp_descr_get, reinterpret_cast<void*>(bind_shortcut)},
                                    {Py_tp_members, members.data()},
                                    {Py_tp_getset, properties.data()},
                                    {Py_tp_methods, methods.data()}}};
  PyType_Spec spec{"shoal.runtime._core.Shortcut", sizeof(ShortcutObject), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_IMMUTABLETYPE,
                   slots.data()};
  return owned(PyType_FromSpec(&spec));
}

PyObject* call_barrier(PyObject* self, PyObject* /*none*/) {
  return result_or_exception([&] {
    py::handle(self).cast<PythonQueue&>().barrier();
    return py::none();
  });
}

}  // namespace

void bind_express(const py::module_& module) {
  static PyMethodDef barrier{"barrier", call_barrier, METH_NOARGS, nullptr};
  const py::object queue = module.attr("Queue");
  queue.attr("barrier") =
      owned(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(queue.ptr()), &barrier));
  module.attr("Shortcut") = make_shortcut_type();
}

}  // namespace shoal

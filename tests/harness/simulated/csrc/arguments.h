// The arguments of an operator that is called by way of torch's stack.
#pragma once

#include <ATen/core/ivalue.h>

namespace sim {

// Replaces each tensor in `value`, however deep in lists, by `change(tensor)`.
template <class Change>
void map_tensors(c10::IValue& value, Change change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isList()) {
    auto list = value.toList().copy();  // the caller still holds the original
    for (size_t i = 0; i < list.size(); i++) {
      c10::IValue item = list.get(i);
      map_tensors(item, change);
      list.set(i, item);
    }
    value = list;
  }
}

}  // namespace sim

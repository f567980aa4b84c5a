#pragma once

#include "python/seam.h"

namespace rowfeed::python {

void bind_requests(nb::module_& module);

}  // namespace rowfeed::python

# An editable install has the module beside its Python source, and a hook that rebuilds it.

# A running process has the old file mapped, so that is replaced and never written to.
set(in_place "${PROJECT_SOURCE_DIR}/src/rowfeed/$<TARGET_FILE_NAME:_core>")
add_custom_target(
  in_place ALL
  COMMAND "${CMAKE_COMMAND}" -E copy "$<TARGET_FILE:_core>" "${in_place}.new"
  COMMAND "${CMAKE_COMMAND}" -E rename "${in_place}.new" "${in_place}"
  VERBATIM)

set(hook "${PROJECT_BINARY_DIR}/_rowfeed_rebuilder")
file(WRITE "${hook}.pth" "${PROJECT_SOURCE_DIR}/src\nimport _rowfeed_rebuilder\n")
file(WRITE "${hook}.txt" "${PROJECT_SOURCE_DIR}\n${PROJECT_BINARY_DIR}\n${CMAKE_COMMAND}")
install(FILES "${hook}.pth" "${hook}.txt" DESTINATION .)
install(FILES tools/editable.py DESTINATION . RENAME _rowfeed_rebuilder.py)

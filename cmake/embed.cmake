# Writes the device headers in FOLDER to OUTPUT as the entries of a C++ array of {name, text}.
file(GLOB headers RELATIVE "${FOLDER}" "${FOLDER}/*.cuh")
set(entries "")
foreach(header IN LISTS headers)
  file(READ "${FOLDER}/${header}" text)
  string(APPEND entries "{\"${header}\", R\"epifuse(${text})epifuse\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "${entries}")

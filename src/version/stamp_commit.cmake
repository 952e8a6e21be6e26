# cmake -Dsource=FOLDER -Doutput=FILE -P stamp_commit.cmake writes FILE from FILE.in, with the folder's commit in it.
# FILE keeps its date unless it changes.
set(archived "$Format:%H$") # `git archive` puts the commit here.
set(commit unknown)
if(EXISTS ${source}/.git)
  execute_process(COMMAND git describe --always --dirty --abbrev=12 --exclude=* WORKING_DIRECTORY ${source}
    OUTPUT_VARIABLE described RESULT_VARIABLE status OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(status EQUAL 0)
    set(commit ${described})
  elseif(EXISTS ${output} AND NOT ${output}.in IS_NEWER_THAN ${output})
    return() # git refuses another user's clone, and that user's build knew better.
  endif()
elseif(archived MATCHES "^[0-9a-f]+$")
  string(SUBSTRING ${archived} 0 12 commit)
endif()
configure_file(${output}.in ${output} @ONLY)

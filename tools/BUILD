py_binary(
    name = "rewrite_saved_model",
    srcs = ["rewrite_saved_model.py"],
    visibility = ["//visibility:public"],
    deps = ["//graphfix"],
)

exports_files(["rewrite_saved_model.py"])

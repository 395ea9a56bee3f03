workspace(name = "fedexec_project")

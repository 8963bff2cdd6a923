#include "cli/cli.h"

int main(int argc, char** argv) { return epifuse::cli::main(argc, argv); }

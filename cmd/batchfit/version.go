package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"
)

// version is set by release builds, with -ldflags "-X main.version=...".
var version string

type versionCommand struct{}

func (versionCommand) Run() error {
	var module string
	if info, ok := debug.ReadBuildInfo(); ok {
		module = info.Main.Version
	}
	_, err := fmt.Printf("batchfit %s %s %s/%s\n", cmp.Or(version, module, "(devel)"), runtime.Version(), runtime.GOOS, runtime.GOARCH)
	return err
}

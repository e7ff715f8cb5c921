package main

import (
	"os"
	"path/filepath"
	"strings"
)

// defaultState returns the journal's folder if --state is not set, or why there is no place for one. It is named after
// --listen, so that several proxies can run on one host.
func (s *settings) defaultState() (string, error) {
	name := strings.NewReplacer(":", "_", "[", "", "]", "", "/", "_", `\`, "_").Replace(s.Listen)
	if dirs := filepath.SplitList(os.Getenv("STATE_DIRECTORY")); len(dirs) > 0 { // systemd's, which can be a list
		return filepath.Join(dirs[0], name), nil
	}
	if dir := os.Getenv("XDG_STATE_HOME"); filepath.IsAbs(dir) {
		return filepath.Join(dir, "batchfit", name), nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return "", err
	}
	return filepath.Join(home, ".local", "state", "batchfit", name), nil
}

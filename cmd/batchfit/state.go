package main

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/internal/journal"
)

// defaultState returns the journal's folder if --state is not set, or "" if there is no place for one. It is named after
// --listen, so that several proxies can run on one host.
func (s *settings) defaultState(log zerolog.Logger) string {
	name := strings.NewReplacer(":", "_", "[", "", "]", "", "/", "_", `\`, "_").Replace(s.Listen)
	if dirs := filepath.SplitList(os.Getenv("STATE_DIRECTORY")); len(dirs) > 0 { // systemd's, which can be a list
		return filepath.Join(dirs[0], name)
	}
	if dir := os.Getenv("XDG_STATE_HOME"); filepath.IsAbs(dir) {
		return filepath.Join(dir, "batchfit", name)
	}
	home, err := os.UserHomeDir()
	if err == nil {
		return filepath.Join(home, ".local", "state", "batchfit", name)
	}
	if s.State == "" {
		log.Warn().Err(err).Msg("running without a journal, so " + journal.RiskWithout + "; set --state")
	}
	return ""
}

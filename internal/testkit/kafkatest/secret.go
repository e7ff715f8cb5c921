package kafkatest

import (
	"os"
	"path/filepath"
	"testing"
)

// SecretFile returns a file that holds a password or a token, as an editor would save it.
func SecretFile(t testing.TB, secret string) string {
	t.Helper()
	file := filepath.Join(t.TempDir(), "secret")
	Must(t, os.WriteFile(file, []byte(secret+"\n"), 0o600))
	return file
}

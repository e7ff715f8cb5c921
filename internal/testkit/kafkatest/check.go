package kafkatest

import (
	"bytes"
	"strings"
	"testing"
	"time"
)

// Must fails the test if there is an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Equal fails the test if got differs from want.
func Equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// Contains fails the test unless text holds every one of the parts.
func Contains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("want %q in:\n%s", part, text)
		}
	}
}

// SameValues fails the test unless the values are the same, each once and in order.
func SameValues(t testing.TB, got, want [][]byte) {
	t.Helper()
	for i := range min(len(got), len(want)) {
		if !bytes.Equal(got[i], want[i]) {
			t.Fatalf("record %d differs (got %d records, want %d)", i, len(got), len(want))
		}
	}
	Equal(t, "records", len(got), len(want))
}

// Eventually waits for a condition that nothing signals.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for began := time.Now(); !holds(); time.Sleep(5*time.Millisecond + time.Since(began)/50) {
		if time.Since(began) > Patience {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

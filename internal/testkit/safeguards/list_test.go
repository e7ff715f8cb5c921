package main

import "testing"

func TestEverySafeguardIsFoundInTheCode(t *testing.T) {
	for _, s := range safeguards {
		if _, err := s.changed("../../.."); err != nil {
			t.Errorf("%s: %v", s.name, err)
		}
	}
}

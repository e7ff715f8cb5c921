package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
)

// largestSafeResponse is the size above which librdkafka and kafka-python stall by default.
const largestSafeResponse = 100_000_000

// checkOffloadMax rejects a 0 that the user gave. In a Config it stands for the default.
func (s *settings) checkOffloadMax() error {
	if s.OffloadMax == 0 {
		return errors.New("--offload-max: must be at least 4KiB; leave it out for the default, or give --offload none to turn offload off")
	}
	return nil
}

// offloadWarnings names the settings that are valid, but probably not what was meant.
func (s *settings) offloadWarnings() (warnings []string) {
	if !s.Offloads() {
		for _, flag := range []string{"offload-max", "offload-missing"} {
			if s.set[flag] {
				warnings = append(warnings, fmt.Sprintf("--%s has no effect without --offload", flag))
			}
		}
		return warnings
	}
	if typed := cmp.Or(s.typedOffload, s.Offload); !strings.ContainsAny(typed, `/\`) && strings.Trim(typed, ".") != "" {
		warnings = append(warnings, fmt.Sprintf("--offload %[1]s is a local folder; write kafka://%[1]s for a topic, or ./%[1]s if the folder is meant", typed))
	}
	if s.OffloadMax > s.MaxClientRequest {
		warnings = append(warnings, fmt.Sprintf("--offload-max %s is above --max-client-request %s, so a producer that sends so large a value uncompressed is disconnected; raise the latter, or lower the former",
			asFlag(s.OffloadMax), asFlag(s.MaxClientRequest)))
	}
	if s.OffloadMax > largestSafeResponse {
		warnings = append(warnings, fmt.Sprintf("--offload-max %s is above %d bytes, where librdkafka and kafka-python consumers stall with their default settings",
			asFlag(s.OffloadMax), largestSafeResponse))
	}
	return warnings
}

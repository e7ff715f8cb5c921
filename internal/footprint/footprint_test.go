package footprint_test

import (
	"testing"

	"github.com/batchfit/batchfit/internal/footprint"
	"github.com/batchfit/batchfit/internal/offload"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestTheBoundCoversTheStoresBuffers(t *testing.T) {
	k.Equal(t, "bytes", footprint.Store, offload.MaxBufferBytes)
}
